#pragma once

#include <cmath>

#include "core/operands.hpp"
#include "core/target.hpp"
#include "formats/fast_math.hpp"

namespace warpsmith {

/// An exponential average. Its terms are worked out in FP64, since 1 - beta would lose digits in FP32.
struct Average {
  float beta = 0;
  float share = 0;  ///< 1 - beta.
  float log_beta = 0;

  [[nodiscard]] WS_HOST_DEVICE float with(float average, float value) const {
    return fmaf(beta, average, share * value);
  }
  /// 1 - beta^step.
  [[nodiscard]] WS_HOST_DEVICE float weight_after(float step) const { return -expm1f(step * log_beta); }
};

struct AdamWCall {
  Rows parameter;
  Rows gradient;
  Rows exp_avg;
  Rows exp_avg_sq;
  const float* step = nullptr;
  Average first;
  Average second;
  float lr = 0;
  float eps = 0;
  float decay = 0;  ///< lr · weight_decay.
};

/// The arithmetic that the backends share.
class AdamWStep {
 public:
  WS_HOST_DEVICE explicit AdamWStep(const AdamWCall& call)
      : call_(call),
        size_(call.lr / call.first.weight_after(*call.step)),
        correction_(reciprocal_sqrt(call.second.weight_after(*call.step))) {}

  WS_HOST_DEVICE void apply(float& parameter, float gradient, float& exp_avg, float& exp_avg_sq) const {
    exp_avg = call_.first.with(exp_avg, gradient);
    exp_avg_sq = call_.second.with(exp_avg_sq, gradient * gradient);
    const float move = size_ * exp_avg * fast_reciprocal(fmaf(fast_sqrt(exp_avg_sq), correction_, call_.eps));
    parameter -= fmaf(call_.decay, parameter, move);
  }

 private:
  const AdamWCall& call_;
  float size_;
  float correction_;
};

struct AdamWKernels {
  void (*update)(const AdamWCall&, const Target&);
};

extern const AdamWKernels kAdamWCuda;

}  // namespace warpsmith
