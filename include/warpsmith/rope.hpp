#pragma once

#include <cstdint>

#include "warpsmith/backend.hpp"
#include "warpsmith/norm.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

struct RopeOptions {
  bool inverse = false;  ///< Rotate the other way, which is the backward pass.
};

struct Rope {
  TensorView q;      ///< [B, Hq, T, d], floating.
  TensorView k;      ///< [B, Hk, T, d], floating; need not have q's dtype.
  TensorView cos;    ///< [T, r], [1, T, r] or [B, T, r] with r <= d, floating.
  TensorView sin;    ///< Like cos.
  TensorView q_out;  ///< Output, like q. May be q itself.
  TensorView k_out;  ///< Output, like k. May be k itself.
};

/// With h = r / 2 rounded down, turns each pair (i, i + h) for i < h by column i of the tables, in FP32 with
/// one rounding. Elements from 2h on pass through.
void rope(const Rope& tensors, const RopeOptions& options = {}, const Execution& execution = {});

/// Heads that take an RMS norm and then the rotation, with the roundings of the two separate ops.
/// d and r are powers of two from 16 to 256.
struct NormedHeads {
  TensorView x;       ///< [B, H, T, d], floating.
  TensorView weight;  ///< [d], any floating dtype.
  TensorView cos;     ///< As in Rope, with contiguous rows.
  TensorView sin;
};

/// `y` is like x.
void rms_norm_rope_forward(const NormedHeads& heads, const TensorView& y, const RmsNormOptions& options = {},
                           const Execution& execution = {});

inline constexpr std::int64_t kRmsNormRopeWorkspaceBytes = 1 << 20;

struct NormedHeadsGradients {
  TensorView grad_y;           ///< Like x.
  TensorView grad_x;           ///< Output, like x.
  OptionalTensor grad_weight;  ///< Output, like weight.
  TensorView workspace;        ///< uint8.
};

void rms_norm_rope_backward(const NormedHeads& heads, const NormedHeadsGradients& gradients,
                            const RmsNormOptions& options = {}, const Execution& execution = {});

}  // namespace warpsmith
