#pragma once

// What the backends of glu_backward_quantize receive.

#include "activation/glu.hpp"
#include "quant/cast.hpp"

namespace warpsmith::quant {

struct GluBackwardCall {
  Encoded preactivation;
  Matrix grad_y;
  Vector row_scale;
  GluOptions glu;
  Encoded grad_rowwise;
  Encoded grad_columnwise;
  Encoded scaled_y;
  Matrix row_dots;
};

struct GluBackwardKernels {
  void (*backward)(const GluBackwardCall&, const Target&);
};

extern const GluBackwardKernels kGluBackwardCpu;
extern const GluBackwardKernels kGluBackwardCuda;

}  // namespace warpsmith::quant
