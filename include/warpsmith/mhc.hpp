#pragma once

// Manifold hyper-connections. T tokens each have M residual streams of width H, with M from 1 to 8 and H at
// least 1. Q is M · (M + 2), or M for a head, which has neither post nor comb. Inputs may have any floating dtype
// and any strides. Arithmetic is FP32, and each output is rounded once to its own floating dtype.

#include <cstdint>
#include <span>

#include "warpsmith/backend.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

inline constexpr int kMhcMaxStreams = 8;

/// Each op reads those that concern it.
struct MhcOptions {
  float rms_eps = 1e-6F;
  float pre_eps = 1e-6F;
  float sinkhorn_eps = 1e-6F;
  float post_mult = 1.0F;
  int repeat = 10;  ///< Sinkhorn's rounds, at least 1.
};

struct MhcSizes {
  std::int64_t tokens = 0;
  std::int64_t streams = 1;
  std::int64_t width = 0;   ///< 0 for an op without a residual.
  std::int64_t mixes = 0;   ///< Q, or 0 for Sinkhorn alone.
  std::int64_t repeat = 0;  ///< 0 for an op without Sinkhorn.
};

/// Bytes of the uint8 `workspace` that an op of these sizes needs.
[[nodiscard]] std::int64_t mhc_workspace_bytes(const MhcSizes& sizes, bool backward, Device device);

/// Copies x [T, H] into every stream of residual [T, M, H].
void mhc_expand_forward(const TensorView& x, const TensorView& residual, const Execution& execution = {});
void mhc_expand_backward(const TensorView& grad_residual, const TensorView& grad_x,
                         const Execution& execution = {});

/// Inputs, or their gradients.
struct MhcApply {
  TensorView residual;  ///< [T, M, H].
  TensorView pre;       ///< [T, M].
};

/// layer_input [T, H] = the sum over i of pre[i] · residual[i].
void mhc_apply_forward(const MhcApply& inputs, const TensorView& layer_input, const Execution& execution = {});
void mhc_apply_backward(const MhcApply& inputs, const TensorView& grad_layer_input, const MhcApply& gradients,
                        const Execution& execution = {});

/// Inputs, or their gradients.
struct MhcPost {
  TensorView layer_output;  ///< [T, H].
  TensorView residual;      ///< [T, M, H].
  TensorView post;          ///< [T, M].
  TensorView comb;          ///< [T, M, M], as [source, destination].
};

/// out[j] = post[j] · layer_output + the sum over i of comb[i, j] · residual[i]. `out` is like the residual.
void mhc_post_forward(const MhcPost& inputs, const TensorView& out, const Execution& execution = {});
void mhc_post_backward(const MhcPost& inputs, const TensorView& grad_out, const MhcPost& gradients,
                       const Execution& execution = {});

/// An entry for each of n layers. The lists of the post steps have n entries, or all have n - 1.
struct MhcLayers {
  std::span<const TensorView> pres;
  std::span<const TensorView> layer_outputs;
  std::span<const TensorView> posts;
  std::span<const TensorView> combs;
  std::span<const TensorView> layer_inputs;  ///< Outputs, one for each of `pres`.
  std::span<const TensorView> residuals;     ///< Outputs, one for each post step.
};

/// Apply and post for each layer in turn, to their bits, without reading the residuals back.
void mhc_recompute(const TensorView& residual, const MhcLayers& layers, const Execution& execution = {});

struct MhcProjection {
  TensorView residual;         ///< [T, M, H].
  TensorView fn;               ///< [Q, M · H].
  OptionalTensor norm_weight;  ///< [M · H].
  TensorView mixes;            ///< float32 [T, Q]: the forward pass writes it, and the backward pass reads it.
  TensorView rstd;             ///< float32 [T], likewise: 1 / sqrt(mean(residual²) + rms_eps).
  TensorView workspace;
};

struct MhcProjectionGradients {
  TensorView residual;
  OptionalTensor fn;
  OptionalTensor norm_weight;
};

/// mixes = rstd · (fn · norm_weight) residual, where one norm spans all of a token's streams.
void mhc_project_forward(const MhcProjection& tensors, const MhcOptions& options = {},
                         const Execution& execution = {});
void mhc_project_backward(const MhcProjection& tensors, const TensorView& grad_mixes,
                          const MhcProjectionGradients& gradients, const Execution& execution = {});

/// Inputs, or their gradients.
struct MhcAffine {
  TensorView scale;  ///< [3], or [1] for a head.
  TensorView base;   ///< [Q].
};

/// Outputs, or their gradients, of which an absent one is 0.
struct MhcCoefficients {
  OptionalTensor pre;   ///< float32 [T, M].
  OptionalTensor post;  ///< float32 [T, M].
  OptionalTensor comb;  ///< float32 [T, M, M].
};

/// With z = mixes · scale + base in three parts: pre = sigmoid(z) + pre_eps, post = post_mult · sigmoid(z), comb =
/// z.
void mhc_split_forward(const TensorView& mixes, const MhcAffine& affine, const MhcCoefficients& outputs,
                       const MhcOptions& options = {}, const Execution& execution = {});
void mhc_split_backward(const TensorView& mixes, const MhcAffine& affine, const MhcCoefficients& upstream,
                        const TensorView& grad_mixes, const MhcAffine& gradients, const TensorView& workspace,
                        const MhcOptions& options = {}, const Execution& execution = {});

/// A softmax along each row of logits [T, M, M], plus sinkhorn_eps. Then 2 · repeat - 1 divisions by the sums, plus
/// sinkhorn_eps, of the columns and the rows in turn.
void mhc_sinkhorn_forward(const TensorView& logits, const TensorView& comb, const MhcOptions& options = {},
                          const Execution& execution = {});
void mhc_sinkhorn_backward(const TensorView& logits, const TensorView& grad_comb, const TensorView& grad_logits,
                           const TensorView& workspace, const MhcOptions& options = {},
                           const Execution& execution = {});

/// Project, split, Sinkhorn and apply, to their bits.
void mhc_pre_forward(const MhcProjection& projection, const MhcAffine& affine, const MhcCoefficients& outputs,
                     const TensorView& layer_input, const MhcOptions& options = {},
                     const Execution& execution = {});

/// An absent gradient is 0.
struct MhcPreUpstream {
  OptionalTensor layer_input;
  MhcCoefficients coefficients;
  OptionalTensor residual;  ///< What reached the residual from its other users, such as the post step.
};

/// Adds the residual's three gradients in FP32, and rounds once. `pre` is the forward pass's.
void mhc_pre_backward(const MhcProjection& projection, const MhcAffine& affine, const TensorView& pre,
                      const MhcPreUpstream& upstream, const MhcProjectionGradients& gradients,
                      const MhcAffine& affine_gradients, const MhcOptions& options = {},
                      const Execution& execution = {});

}  // namespace warpsmith
