#pragma once

// The SwiGLU that goes in front of a cast. Unlike the layers' own, it uses the accurate exp and division, in an
// order that the formats' contract fixes.

#include "core/checks.hpp"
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

class SwigluTerm {
 public:
  // Comparisons, because fmin would lose a NaN.
  WS_HOST_DEVICE SwigluTerm(float gate, float up, float limit)
      : gate_clamped_(gate > limit),
        up_clamped_(fabsf(up) > limit),
        gate_(gate_clamped_ ? limit : gate),
        up_(up_clamped_ ? copysignf(limit, up) : up),
        denominator_(1.0F + expf(-gate_)) {}

  [[nodiscard]] WS_HOST_DEVICE float y() const { return gate_ / denominator_ * up_; }

  [[nodiscard]] WS_HOST_DEVICE float grad_gate(float grad_y) const {
    return gate_clamped_ ? 0.0F : grad_y * sigmoid() * up_ * fmaf(gate_, 1.0F - sigmoid(), 1.0F);
  }

  [[nodiscard]] WS_HOST_DEVICE float grad_up(float grad_y) const {
    return up_clamped_ ? 0.0F : grad_y * sigmoid() * gate_;
  }

 private:
  [[nodiscard]] WS_HOST_DEVICE float sigmoid() const { return 1.0F / denominator_; }

  bool gate_clamped_;
  bool up_clamped_;
  float gate_;
  float up_;
  float denominator_;
};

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

void check_limit(const Arguments& check, float limit);

}  // namespace warpsmith::quant
