#pragma once

// The SwiGLU that goes in front of a cast. Unlike the layers' own, it uses the accurate exp and division, in an
// order that the formats' contract fixes.

#include "core/checks.hpp"
#include "formats/array.hpp"
#include "formats/fast_math.hpp"
#include "formats/matrix.hpp"

namespace warpsmith::quant {

/// How many values were clamped: gate > limit, up > limit, up < -limit.
struct ClampCounts {
  unsigned gate = 0;
  unsigned up_above = 0;
  unsigned up_below = 0;

  WS_HOST_DEVICE void add(float raw_gate, float raw_up, float limit) {
    gate += raw_gate > limit ? 1 : 0;
    up_above += raw_up > limit ? 1 : 0;
    up_below += raw_up < -limit ? 1 : 0;
  }
};

/// With `Moderate`, the gate must be in the range that `with_swiglu_terms` tests for.
template <bool Moderate = false>
class SwigluTerm {
 public:
  WS_HOST_DEVICE SwigluTerm(float gate, float up, float limit)
      : gate_clamped_(gate > limit),
        up_clamped_(fabsf(up) > limit),
        gate_(min_keeping_nan(gate, limit)),
        up_(clamp_keeping_nan(up, limit)) {
    const float denominator = 1.0F + expf(-gate_);
#ifdef __CUDA_ARCH__
    if constexpr (Moderate) {  // The steps of a correctly rounded division, without its tests for extremes.
      const float estimate = rough_reciprocal(denominator);
      sigmoid_ = fmaf(estimate, fmaf(-denominator, estimate, 1.0F), estimate);
      const float quotient = gate_ * sigmoid_;
      silu_ = fmaf(sigmoid_, fmaf(-denominator, quotient, gate_), quotient);
      return;
    }
#endif
    sigmoid_ = 1.0F / denominator;
    silu_ = gate_ / denominator;
  }

  [[nodiscard]] WS_HOST_DEVICE float y() const { return silu_ * up_; }

  [[nodiscard]] WS_HOST_DEVICE float grad_gate(float grad_y) const {
    return gate_clamped_ ? 0.0F : grad_y * sigmoid_ * up_ * fmaf(gate_, 1.0F - sigmoid_, 1.0F);
  }

  [[nodiscard]] WS_HOST_DEVICE float grad_up(float grad_y) const {
    return up_clamped_ ? 0.0F : grad_y * sigmoid_ * gate_;
  }

 private:
  bool gate_clamped_;
  bool up_clamped_;
  float gate_;
  float up_;
  float sigmoid_;
  float silu_;
};

/// Calls `body(i, term)` for each element of a run.
template <int N, class Body>
WS_HOST_DEVICE void with_swiglu_terms(const Floats<N>& gate, const Floats<N>& up, float limit, const Body& body) {
  // Doubled, the bits lose their sign. What is below the range wraps round to above it.
  const std::uint32_t least = 2 * bits_of(0x1p-60F);
  std::uint32_t farthest = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) farthest = greater(farthest, (2 * bits_of(min_keeping_nan(gate[i], limit))) - least);
  if (farthest < (2 * bits_of(64.0F)) - least) {
#pragma unroll
    for (int i = 0; i < N; ++i) body(i, SwigluTerm<true>(gate[i], up[i], limit));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) body(i, SwigluTerm<false>(gate[i], up[i], limit));
  }
}

/// The routing weight of each row, or 1 if there are none.
struct RowWeights {
  Vector slots;
  Matrix weights;

  /// Checks the slots' values too, where that can be done.
  static RowWeights checked(const Arguments& check, const OptionalTensor& slots, const OptionalTensor& weights,
                            Index rows, bool unique, void* stream);

  [[nodiscard]] WS_HOST_DEVICE Index slot(Index row) const { return slots.at<std::int32_t>(row); }

  /// An entry of a table shaped like the weights.
  static WS_HOST_DEVICE float& at(const Matrix& table, Index slot) {
    const auto token = static_cast<unsigned>(slot) / static_cast<unsigned>(table.columns);
    return table.at<float>(token, slot - (token * table.columns));
  }

  [[nodiscard]] WS_HOST_DEVICE float of(Index row) const {
    if (!slots) return 1.0F;
    const Index index = slot(row);
    if (index < 0) return 0.0F;
    return index < weights.size() ? at(weights, index) : NAN;
  }
};

[[nodiscard]] float checked_limit(const Arguments& check, float limit);

}  // namespace warpsmith::quant
