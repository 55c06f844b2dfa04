#pragma once

#include "core/operands.hpp"
#include "core/target.hpp"

namespace warpsmith {

struct ScaleCall {
  Rows x;
  Vector factor;
  Rows y;
};

struct ScaleKernels {
  void (*scale)(const ScaleCall&, const Target&);
};

extern const ScaleKernels kScaleCuda;

}  // namespace warpsmith
