#pragma once

// What the backends of softmax receive.

#include "core/operands.hpp"
#include "core/target.hpp"

namespace warpsmith {

struct SoftmaxForwardCall {
  Rows x;
  Rows y;
};

struct SoftmaxBackwardCall {
  Rows grad_y;
  Rows y;
  Rows grad_x;
};

struct SoftmaxKernels {
  void (*forward)(const SoftmaxForwardCall&, const Target&);
  void (*backward)(const SoftmaxBackwardCall&, const Target&);
};

extern const SoftmaxKernels kSoftmaxCpu;
extern const SoftmaxKernels kSoftmaxCuda;
extern const SoftmaxKernels kSoftmaxSm90;

}  // namespace warpsmith
