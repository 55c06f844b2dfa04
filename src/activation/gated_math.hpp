#pragma once

// The arithmetic of swiglu and geglu that every backend shares.

#include <numbers>

#include "formats/math_for.hpp"
#include "warpsmith/activation.hpp"

namespace warpsmith {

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

template <class T, Gelu Form>
class GegluElement {
 public:
  WS_HOST_DEVICE GegluElement(float gate, float up, const GegluOptions& /*options*/) : up_(up) {
    constexpr float kPeakDensity = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
    float share = 0;  // Of the gate that passes.
    float density = 0;
    if constexpr (Form == Gelu::kErf) {
      share = 0.5F + (0.5F * erff(gate * (0.5F * std::numbers::sqrt2_v<float>)));
      density = kPeakDensity * exp_for<T>(-0.5F * gate * gate);
    } else {
      // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative gates.
      constexpr float kLinear = 4 * kPeakDensity;
      constexpr float kCubic = 0.044715F * kLinear;
      const float square = fminf(gate * gate, 1e4F);  // Saturated long before, and never infinite.
      const float odds = exp_for<T>(-fabsf(gate) * (kLinear + (kCubic * square)));
      const float larger = reciprocal_for<T>(1.0F + odds);
      const float smaller = odds * larger;
      share = gate > 0 ? larger : smaller;
      density = larger * smaller * (kLinear + (3 * kCubic * square));
    }
    gelu_ = gate * share;
    slope_ = share + (gate * density);
  }

  [[nodiscard]] WS_HOST_DEVICE float y() const { return round_to<T>(gelu_) * up_; }
  [[nodiscard]] WS_HOST_DEVICE float grad_gate(float grad_y) const { return grad_y * up_ * slope_; }
  [[nodiscard]] WS_HOST_DEVICE float grad_up(float grad_y) const { return grad_y * gelu_; }

 private:
  float up_;
  float gelu_;
  float slope_;
};

/// Calls `body(T{}, std::type_identity<Element>{})` with the types that a dtype and the options stand for.
template <class Body>
void with_gated_element(DType dtype, const SwigluOptions& /*options*/, const Body& body) {
  with_float_type(dtype, [&]<class T>(T type) { body(type, std::type_identity<SwigluElement<T>>{}); });
}

template <class Body>
void with_gated_element(DType dtype, const GegluOptions& options, const Body& body) {
  with_float_type(dtype, [&]<class T>(T type) {
    if (options.form == Gelu::kErf) {
      body(type, std::type_identity<GegluElement<T, Gelu::kErf>>{});
    } else {
      body(type, std::type_identity<GegluElement<T, Gelu::kTanh>>{});
    }
  });
}

}  // namespace warpsmith
