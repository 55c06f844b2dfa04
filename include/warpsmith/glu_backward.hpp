#pragma once

// The step between the matmuls of an FP8 MLP's backward pass.

#include "warpsmith/gemm.hpp"
#include "warpsmith/quant.hpp"

namespace warpsmith {

/// Every format is E4M3 with FP32 scales, and those of the outputs have the rule kAmax or kCeil.
struct GluBackwardQuantize {
  Quantized preactivation;         ///< [R, 2n] = [gate | up] in blocks of 1 x 128, where 128 divides n.
  TensorView grad_y;               ///< bfloat16 [R, n].
  OptionalTensor row_scale;        ///< float32 [R]: what each row of y was multiplied by.
  Quantized grad_rowwise;          ///< Output, [R, 2n] in blocks of 1 x 128: the preactivation's gradient.
  Quantized grad_columnwise;       ///< Output: the same in blocks of 128 x 1, with transposed data.
  Quantized scaled_y;              ///< Output, [R, n] likewise, or in blocks of 128 x 128: row_scale · y.
  OptionalTensor row_dots;         ///< Output, float32 [R, n / 128]: the sums of grad_y · y over each 128 columns.
  OptionalTensor grad_floats;      ///< Output, bfloat16 [R, 2n]: the preactivation's gradient before its casts.
  OptionalTensor scaled_y_floats;  ///< Output, bfloat16 [R, n], likewise.
};

/// The backward pass of a gated activation that is not interleaved. Each result is rounded to bfloat16 and then
/// cast as `quantize` would cast it. `grad_rowwise.data` may be `preactivation.data`. `grad_columnwise` and
/// `scaled_y`, which only the weights' gradients read, are skipped if they have no data.
void glu_backward_quantize(const GluBackwardQuantize& tensors, const GluOptions& options = {},
                           const Execution& execution = {});

}  // namespace warpsmith
