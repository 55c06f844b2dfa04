#pragma once

#include <cstdint>

#include "warpsmith/backend.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

struct SwigluOptions {
  float gate_multiplier = 1.0F;
  float down_multiplier = 1.0F;
};

/// All tensors share one shape and one floating dtype. For a packed [..., 2F] tensor, pass its two halves.
struct SwigluForward {
  TensorView gate;
  TensorView up;
  TensorView y;  ///< Output.
};

/// y = silu(gate_multiplier · gate) · up · down_multiplier, rounded after each product as PyTorch does.
void swiglu_forward(const SwigluForward& tensors, const SwigluOptions& options = {},
                    const Execution& execution = {});

struct SwigluBackward {
  TensorView grad_y;
  TensorView gate;
  TensorView up;
  TensorView grad_gate;  ///< Output.
  TensorView grad_up;    ///< Output.
  OptionalTensor y;      ///< Output: the forward result again, so that it need not be kept.
};

void swiglu_backward(const SwigluBackward& tensors, const SwigluOptions& options = {},
                     const Execution& execution = {});

enum class Gelu : std::uint8_t {
  kTanh,  ///< The approximation by tanh.
  kErf,   ///< The exact form.
};

struct GegluOptions {
  Gelu form = Gelu::kTanh;
};

using GegluForward = SwigluForward;
using GegluBackward = SwigluBackward;

/// y = gelu(gate) · up, rounded after each product as PyTorch does.
void geglu_forward(const GegluForward& tensors, const GegluOptions& options = {}, const Execution& execution = {});

void geglu_backward(const GegluBackward& tensors, const GegluOptions& options = {},
                    const Execution& execution = {});

}  // namespace warpsmith
