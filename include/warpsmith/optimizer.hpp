#pragma once

#include "warpsmith/backend.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

struct AdamWTensors {
  TensorView parameter;   ///< Floating, with contiguous rows. Updated.
  TensorView gradient;    ///< Like parameter, in any layout.
  TensorView exp_avg;     ///< Like parameter. Updated.
  TensorView exp_avg_sq;  ///< Like parameter. Updated.
  TensorView step;        ///< One float32: the number of this step, from 1.
};

/// One step of AdamW as PyTorch defines it, in FP32 with one rounding of each result.
void adamw(const AdamWTensors& tensors, const AdamWOptions& options = {}, const Execution& execution = {});

}  // namespace warpsmith
