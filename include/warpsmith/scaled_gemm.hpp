#pragma once

// The grouped products of gemm.hpp on quantized operands, in any formats. The result is the product of the
// dequantized values, and docs/quantization.md says which formats are fast.
//
// Each function returns the bytes of `workspace` that it needs, which depend on the backend and on all the other
// arguments. Called without a workspace, it does nothing else.
//
// Results have any floating dtype, the same for all of a call's. So has the bias, unless a scatter is to float32.

#include <cstdint>
#include <optional>
#include <variant>

#include "warpsmith/gemm.hpp"
#include "warpsmith/quant.hpp"

namespace warpsmith {

/// Row r of group e is alpha[e] · a[r] · b[e] + bias[e].
struct ScaledProduct {
  std::variant<TensorView, Quantized> a;  ///< [R, K], or [any, K] with `gather`.
  Quantized b;                            ///< The E matrices, each under the one before.
  bool transposes_b = false;              ///< They are [N, K], not [K, N].
  /// The rows of a matrix, if there are more after each, such as zeros that keep blocks to one matrix.
  std::optional<std::int64_t> matrix_rows;
  std::optional<Groups> groups;  ///< If absent, one group has all the rows.
  OptionalTensor gather;         ///< As in GroupedProduct.
  OptionalTensor bias;           ///< [E, N].
  OptionalTensor alpha;          ///< float32 [E].
  OptionalTensor workspace;      ///< uint8.
};

std::int64_t scaled_mm(const ScaledProduct& product, const TensorView& out, const Execution& execution = {});

std::int64_t scaled_mm_scatter(const ScaledProduct& product, const GroupedScatter& tensors,
                               const Execution& execution = {});

std::int64_t scaled_mm_glu(const ScaledProduct& product, const GroupedGlu& tensors, const GluOptions& options = {},
                           const Execution& execution = {});

/// Outputs, in any formats but those that are stochastic or lossless.
struct QuantizedGlu {
  Quantized y;                             ///< [R, N / 2].
  std::optional<Quantized> preactivation;  ///< [R, N].
};

/// Casts what scaled_mm_glu gives in the bias's dtype, or without a bias in bfloat16.
std::int64_t scaled_mm_glu_quantize(const ScaledProduct& product, const QuantizedGlu& tensors,
                                    const GluOptions& options = {}, const Execution& execution = {});

std::int64_t scaled_mm_glu_backward(const ScaledProduct& product, const GroupedGluBackward& tensors,
                                    const GluOptions& options = {}, const Execution& execution = {});

/// If `a` and `b` have the same Hadamard transform, it is not undone, and groups must end on multiples of 16.
struct ScaledWeightGradient {
  Quantized a;                   ///< [R, M].
  Quantized b;                   ///< [R, N].
  std::optional<Groups> groups;  ///< If absent, one group has all the rows.
  OptionalTensor a_scale;        ///< float32 [E]: a factor of each group's rows of `a`.
  OptionalTensor b_scale;        ///< Likewise.
  /// The scales, which are swizzled and transposed, were laid out for each group alone and then joined. Groups
  /// must start on multiples of four blocks.
  bool scales_by_group = false;
  TensorView out;               ///< As in GroupedWeightGradient.
  OptionalTensor out_pointers;  ///< As in GroupedWeightGradient.
  OptionalTensor workspace;     ///< uint8.
};

std::int64_t scaled_weight_gradient(const ScaledWeightGradient& tensors, bool accumulate = false,
                                    const Execution& execution = {});

}  // namespace warpsmith
