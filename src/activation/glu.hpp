#pragma once

#include "formats/fast_math.hpp"
#include "warpsmith/gemm.hpp"

namespace warpsmith {

/// One element of the gated activation that GluOptions describes. Without `Clamps` the limit is not looked at.
template <bool Clamps>
class GluElement {
 public:
  WS_HOST_DEVICE GluElement(float gate, float up, const GluOptions& options) {
    if constexpr (Clamps) {  // Comparisons, because fmin would lose a NaN.
      gate_clamped_ = gate > options.limit;
      up_clamped_ = fabsf(up) > options.limit;
      gate = gate_clamped_ ? options.limit : gate;
      up = up_clamped_ ? copysignf(options.limit, up) : up;
    }
    const float scaled = options.alpha * gate;
    const float sigmoid = fast_sigmoid(scaled);
    up_ = up + options.up_offset;
    swish_ = gate * sigmoid;
    slope_ = sigmoid * (1.0F + (scaled * (1.0F - sigmoid)));
  }

  [[nodiscard]] WS_HOST_DEVICE float y() const { return swish_ * up_; }
  [[nodiscard]] WS_HOST_DEVICE float grad_gate(float grad_y) const {
    return gate_clamped_ ? 0.0F : grad_y * up_ * slope_;
  }
  [[nodiscard]] WS_HOST_DEVICE float grad_up(float grad_y) const { return up_clamped_ ? 0.0F : grad_y * swish_; }

 private:
  float up_;
  float swish_;
  float slope_;
  bool gate_clamped_ = false;
  bool up_clamped_ = false;
};

}  // namespace warpsmith
