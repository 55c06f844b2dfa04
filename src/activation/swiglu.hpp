#pragma once

// What the backends of swiglu receive, and the arithmetic that they share.

#include "core/operands.hpp"
#include "core/target.hpp"
#include "formats/fast_math.hpp"
#include "formats/floats.hpp"
#include "warpsmith/activation.hpp"

namespace warpsmith {

/// The forward pass has no gradients; the backward pass may lack y.
struct SwigluCall {
  Rows gate;
  Rows up;
  Rows y;
  Rows grad_y;
  Rows grad_gate;
  Rows grad_up;
  SwigluOptions options;
};

struct SwigluKernels {
  void (*forward)(const SwigluCall&, const Target&);
  void (*backward)(const SwigluCall&, const Target&);
};

extern const SwigluKernels kSwigluCpu;
extern const SwigluKernels kSwigluCuda;

/// One element of type T. Results are left for the store to round.
template <class T>
class SwigluElement {
 public:
  WS_HOST_DEVICE SwigluElement(float gate, float up, const SwigluOptions& options)
      : options_(options), up_(up), scaled_(options.gate_multiplier * gate) {
    if constexpr (std::is_same_v<T, float>) {
      const float denominator = 1.0F + expf(-scaled_);
      sigmoid_ = 1.0F / denominator;
      silu_ = scaled_ / denominator;
    } else {
      sigmoid_ = fast_reciprocal(1.0F + fast_exp(-scaled_));
      silu_ = scaled_ * sigmoid_;
    }
  }

  [[nodiscard]] WS_HOST_DEVICE float y() const {
    return round_to<T>(round_to<T>(silu_) * up_) * options_.down_multiplier;
  }
  [[nodiscard]] WS_HOST_DEVICE float grad_gate(float grad_y) const {
    const float slope = sigmoid_ * (1.0F + (scaled_ * (1.0F - sigmoid_)));
    return grad_y * (options_.down_multiplier * options_.gate_multiplier) * up_ * slope;
  }
  [[nodiscard]] WS_HOST_DEVICE float grad_up(float grad_y) const {
    return grad_y * options_.down_multiplier * silu_;
  }

 private:
  SwigluOptions options_;
  float up_;
  float scaled_;
  float sigmoid_;
  float silu_;
};

}  // namespace warpsmith
