#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "warpsmith/backend.hpp"
#include "warpsmith/quant.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  // Each of these is one float32 on the parameters' device, so that setting it needs no wait for the host.
  OptionalTensor device_lr;   ///< In place of `lr`.
  OptionalTensor grad_scale;  ///< The gradients are divided by it as they are read.
  OptionalTensor found_inf;   ///< Unless it is 0, nothing is updated.
};

/// What the next step's products read of a parameter, written as it is updated. It must then be contiguous, as must
/// its gradient and moments, and as a matrix have multiples of 128 rows and columns.
struct AdamWCasts {
  OptionalTensor copy;  ///< Of a float32 parameter: contiguous bfloat16, of its shape.
  /// Both or neither: E4M3 in blocks of 128 x 128, with float32 scales in the row layout, by the amax or the ceil
  /// rule. They get the bits of `quantize`. The second differs only in its transposed data, and perhaps scales.
  std::optional<Quantized> rowwise;
  std::optional<Quantized> columnwise;
  std::int64_t first_row = 0;  ///< The parameter's place in those, a multiple of 128.
};

struct AdamWTensors {
  TensorView parameter;   ///< Floating, with contiguous rows. Updated.
  TensorView gradient;    ///< Like parameter, in any layout.
  TensorView exp_avg;     ///< Like parameter, or bfloat16 for a float16 one, which lacks the range. Updated.
  TensorView exp_avg_sq;  ///< Like exp_avg. Updated.
  TensorView step;        ///< One float32: the number of this step, from 1.
  std::uint64_t key = 0;  ///< Of its random numbers. Give each parameter its own, and the same on every replica.
  AdamWCasts casts;       ///< Outputs. Not with `found_inf`.
};

/// One step of AdamW as PyTorch defines it, in FP32, for tensors on one device.
///
/// 16-bit results are rounded stochastically, so an update far below their spacing is kept on average. The random
/// numbers follow from the key, the step and the element's row-major index alone. On a GPU, one launch takes 128
/// contiguous tensors of one dtype.
void adamw(std::span<const AdamWTensors> tensors, const AdamWOptions& options = {},
           const Execution& execution = {});

inline void adamw(const AdamWTensors& tensors, const AdamWOptions& options = {}, const Execution& execution = {}) {
  adamw(std::span(&tensors, 1), options, execution);
}

}  // namespace warpsmith
