#pragma once

// Engram: a memory of n-grams that is looked up by hash and gated into the residual streams. T tokens each have M
// streams of width H. N-grams of 2 to N tokens each have J tables, whose rows have width D.
//
// Tensors of rank 3 may have any outer strides, outputs too, so that k, v and their gradients can be slices of one
// projection. k and v have one floating dtype and x may have another. `statistics`, `inverse_rms` and `depth` are
// contiguous.

#include <cstdint>

#include "warpsmith/backend.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

/// For each of L layers, h_n is the XOR over i < n of ids[t, i] · multipliers[l, i], wrapping in int64. Column
/// (n - 2) · J + j of `rows` is h_n mod sizes[l, n - 2, j], never negative, plus its offset. A size below 1, or a
/// table that lies outside int32, is an error where values are checked, and gives the row -1 elsewhere.
struct EngramHash {
  TensorView ids;          ///< int32 or int64 [T, N]. Column i is the token i places back.
  TensorView multipliers;  ///< int64 [L, N].
  TensorView sizes;        ///< int32 [L, N - 1, J].
  TensorView offsets;      ///< int32 [L, (N - 1) · J].
  TensorView rows;         ///< Output, int32 [L, T, (N - 1) · J].
};
void engram_hash(const EngramHash& tensors, const Execution& execution = {});

/// One layer's hash of B sequences of S tokens, with its tables laid end to end. Ids are replaced by their classes,
/// unless they are negative, and places before the start of a document hold the class of `pad_id`. An id of V or
/// more is an error where values are checked, and gives the row -1 elsewhere.
struct EngramRows {
  TensorView input_ids;         ///< int32 or int64 [B, S].
  OptionalTensor position_ids;  ///< The same. A 0 starts a document, as does the start of a sequence.
  TensorView classes;           ///< int32 [V].
  TensorView multipliers;       ///< int64 [N].
  TensorView sizes;             ///< int32 [N - 1, J].
  TensorView rows;              ///< Output, int32 [B · S, (N - 1) · J].
  TensorView depth;             ///< Output, int32 [B · S]: earlier tokens of the same document, at most N.
};
void engram_rows(const EngramRows& tensors, std::int64_t pad_id, const Execution& execution = {});

/// out[i] = table[rows[i]], rounded to the dtype of `out`. `rows` is int32 [P]. One outside the table is an error
/// where values are checked, and gives NaN elsewhere.
void engram_lookup_forward(const TensorView& table, const TensorView& rows, const TensorView& out,
                           const Execution& execution = {});

/// Sums the gradients of equal rows in a fixed order. A row outside the table is left out.
struct EngramLookupBackward {
  TensorView grad_out;     ///< [P, D].
  TensorView sorted_rows;  ///< int32 [P], ascending.
  TensorView order;        ///< int64 [P]: where each of those was before a stable sort.
  /// [table rows, D], to whose rows the sums are added. Or, if `compact`, an output [P, D] that gets each sum at
  /// the first of its equal rows and zeros at the others.
  TensorView grad_table;
  TensorView workspace;
};
[[nodiscard]] std::int64_t engram_lookup_workspace_bytes(std::int64_t count, std::int64_t width);
void engram_lookup_backward(const EngramLookupBackward& tensors, bool compact, const Execution& execution = {});

/// weight = weight_hidden · weight_embed, all [M, H], in float32.
void engram_fused_weight(const TensorView& weight_hidden, const TensorView& weight_embed, const TensorView& weight,
                         const Execution& execution = {});

/// With dw the sum of any number of partial sums: grad_hidden += dw · weight_embed, grad_embed += dw ·
/// weight_hidden.
struct EngramWeightReduce {
  TensorView partials;  ///< float32 [B, M, H].
  TensorView weight_hidden;
  TensorView weight_embed;
  OptionalTensor grad_hidden;
  OptionalTensor grad_embed;
};
/// Without `accumulate`, the gradients are overwritten.
void engram_grad_w_reduce(const EngramWeightReduce& tensors, bool accumulate = true,
                          const Execution& execution = {});

struct EngramGateOptions {
  float eps = 1e-20F;  ///< Of the norms of x and k.
  float clamp = 1e-6F;
  bool add_x = true;
  float norm_eps = 1e-5F;  ///< Of `inverse_rms`.
};

/// With rx and rk the reciprocal RMS of a row of x and k, dot = Σ x · weight · k and z = dot · rx · rk / √H:
/// gate = sigmoid(sign(z) · √max(|z|, clamp)), and y = gate · v, plus x if `add_x`.
struct EngramGateForward {
  TensorView x;                ///< [T, M, H].
  TensorView k;                ///< [T, M, H].
  TensorView v;                ///< [T, H].
  TensorView weight;           ///< float32 [M, H].
  OptionalTensor y;            ///< Output, like x.
  OptionalTensor statistics;   ///< Output, float32 [T, M, 4]: dot, gate, rx and rk.
  OptionalTensor inverse_rms;  ///< Output, float32 [T, M]: the reciprocal RMS of gate · v, for the convolution.
};
void engram_gate_forward(const EngramGateForward& tensors, const EngramGateOptions& options = {},
                         const Execution& execution = {});

struct EngramGateBackward {
  TensorView grad_y;
  TensorView x;
  TensorView k;
  TensorView v;
  TensorView weight;
  TensorView statistics;
  OptionalTensor inverse_rms;
  /// With `inverse_rms`: the gradient of gate · v · inverse_rms, like k. It may be the same tensor as `grad_k`.
  OptionalTensor grad_normed;
  TensorView grad_x;
  TensorView grad_k;
  TensorView grad_v;
  TensorView grad_weight;  ///< Output, contiguous.
  TensorView workspace;
};
[[nodiscard]] std::int64_t engram_gate_workspace_bytes(const TensorView& x, const Execution& execution = {});
void engram_gate_backward(const EngramGateBackward& tensors, const EngramGateOptions& options = {},
                          const Execution& execution = {});

inline constexpr int kEngramMaxTaps = 4;

/// With u = gate · v and n = u · inverse_rms, c[t] = Σ filter[i] · n[t - (taps - 1 - i) · dilation], over the
/// places that are in t's document. Neither u nor n is ever stored.
struct EngramConvolution {
  TensorView v;
  TensorView statistics;
  TensorView inverse_rms;
  TensorView filter;  ///< float32 [taps, M, H], with the norm's weight multiplied in.
  TensorView depth;   ///< int32 [T]: earlier tokens of the same document, counted at least up to `dilation`.
  std::int64_t dilation = 1;
};

/// y = x + u + SiLU(c).
void engram_conv_forward(const EngramConvolution& convolution, const TensorView& x, const TensorView& y,
                         const Execution& execution = {});

/// The gradients of n, in v's dtype, and of the filter, contiguous. engram_gate_backward does the rest.
[[nodiscard]] std::int64_t engram_conv_workspace_bytes(const EngramConvolution& convolution,
                                                       const Execution& execution = {});
void engram_conv_backward(const EngramConvolution& convolution, const TensorView& grad_y,
                          const TensorView& grad_normed, const TensorView& grad_filter, const TensorView& workspace,
                          const Execution& execution = {});

}  // namespace warpsmith
