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
  Encoded grad_columnwise;  ///< This and the next are skipped if they have no data.
  Encoded scaled_y;
  Matrix row_dots;
  Matrix grad_floats;
  Matrix scaled_y_floats;
};

struct GluBackwardKernels {
  void (*backward)(const GluBackwardCall&, const Target&);
};

extern const GluBackwardKernels kGluBackwardCpu;
extern const GluBackwardKernels kGluBackwardCuda;

}  // namespace warpsmith::quant
