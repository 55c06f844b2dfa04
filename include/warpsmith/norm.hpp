#pragma once

#include <cstdint>

#include "warpsmith/backend.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

/// Where RMS norm rounds to the input's dtype. Statistics are FP32 in every mode.
enum class Casting : std::uint8_t {
  kGemma,  ///< Once, at the end.
  kLlama,  ///< Also the normalised row, before the weight multiplies it.
  kNone,   ///< As kLlama, and also the reciprocal RMS and `weight + offset`.
};

struct RmsNormOptions {
  float eps = 1e-6F;
  float offset = 0.0F;  ///< Added to the weight; unused without one.
  Casting casting = Casting::kGemma;
};

struct RmsNormForward {
  TensorView x;             ///< [..., N], floating.
  OptionalTensor residual;  ///< x's shape; x's dtype or float32. Added to x before the norm.
  OptionalTensor weight;    ///< [N], any floating dtype.
  TensorView y;             ///< Output, like x.
  OptionalTensor sum;       ///< Output x + residual, like residual. Given exactly when residual is.
};

/// y = s / sqrt(mean(s²) + eps) · (weight + offset), where s is x, or x + residual rounded to sum's dtype.
/// Dispatches as "add_rms_norm" with a residual and as "rms_norm" without.
void rms_norm_forward(const RmsNormForward& tensors, const RmsNormOptions& options = {},
                      const Execution& execution = {});

struct RmsNormBackward {
  TensorView grad_y;             ///< [..., N], floating.
  OptionalTensor grad_sum;       ///< Like input: the gradient that reached `sum` from its other users.
  TensorView input;              ///< What was normalised: x, or sum. grad_y's dtype or float32.
  OptionalTensor weight;         ///< As in the forward pass.
  TensorView grad_x;             ///< Output, like grad_y.
  OptionalTensor grad_residual;  ///< Output, like input. Given exactly when input is wider than grad_y.
  OptionalTensor grad_weight;    ///< Output, like weight.
  OptionalTensor workspace;      ///< uint8 scratch of rms_norm_workspace_bytes(), for grad_weight.
};

/// Bytes of scratch that the backward pass needs for grad_weight. `tensors.workspace` is not looked at.
[[nodiscard]] std::int64_t rms_norm_workspace_bytes(const RmsNormBackward& tensors,
                                                    const Execution& execution = {});

/// Takes the forward pass's options, and works each row's RMS out again from the read that it makes anyway.
/// Dispatches as "add_rms_norm" with grad_sum or grad_residual and as "rms_norm" without.
void rms_norm_backward(const RmsNormBackward& tensors, const RmsNormOptions& options = {},
                       const Execution& execution = {});

struct LayerNormOptions {
  float eps = 1e-5F;
};

struct LayerNormForward {
  TensorView x;           ///< [..., N], floating.
  OptionalTensor weight;  ///< [N], any floating dtype.
  OptionalTensor bias;    ///< [N], any floating dtype.
  TensorView y;           ///< Output, like x.
};

/// y = (x - mean(x)) / sqrt(variance(x) + eps) · weight + bias, with one rounding.
void layer_norm_forward(const LayerNormForward& tensors, const LayerNormOptions& options = {},
                        const Execution& execution = {});

struct LayerNormBackward {
  TensorView grad_y;           ///< Like x.
  TensorView x;                ///< As in the forward pass.
  OptionalTensor weight;       ///< As in the forward pass.
  TensorView grad_x;           ///< Output, like x.
  OptionalTensor grad_weight;  ///< Output, [N], any floating dtype.
  OptionalTensor grad_bias;    ///< Output, [N], any floating dtype.
  OptionalTensor workspace;    ///< uint8 scratch of layer_norm_workspace_bytes(), for those two.
};

/// Bytes of scratch that the backward pass needs. `tensors.workspace` is not looked at.
[[nodiscard]] std::int64_t layer_norm_workspace_bytes(const LayerNormBackward& tensors,
                                                      const Execution& execution = {});

/// Takes the forward pass's options, and works each row's mean and variance out again.
void layer_norm_backward(const LayerNormBackward& tensors, const LayerNormOptions& options = {},
                         const Execution& execution = {});

/// y = exp(x) / sum(exp(x)) over the last axis. The output y is like x. A row with nothing above -inf gives NaN.
void softmax_forward(const TensorView& x, const TensorView& y, const Execution& execution = {});

/// The output grad_x, and grad_y, are like the forward pass's y.
void softmax_backward(const TensorView& grad_y, const TensorView& y, const TensorView& grad_x,
                      const Execution& execution = {});

}  // namespace warpsmith
