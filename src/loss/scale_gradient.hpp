#pragma once

#include "core/operands.hpp"
#include "core/target.hpp"

namespace warpsmith {

struct ScaleCall {
  Rows x;
  Vector factor;  ///< For each row, with a stride of 0 if they share it.
  Rows y;
  bool in_place = false;
};

struct ScaleKernels {
  void (*scale)(const ScaleCall&, const Target&);
};

extern const ScaleKernels kScaleCuda;

}  // namespace warpsmith
