#pragma once

// The arithmetic of cross-entropy that every backend shares. z is a logit after the soft cap.

#include <cmath>

#include "formats/elements.hpp"
#include "formats/fast_math.hpp"
#include "warpsmith/loss.hpp"

namespace warpsmith {

/// Everything that a row's loss needs from memory, apart from its logits.
struct RowLabel {
  Index target = 0;
  float weight = 1;  ///< The target's class weight.
  float loss_scale = 0;
  float z_loss_scale = 0;
  float class_weight_sum = 0;
};

/// Labels and options, checked.
struct LossSetting {
  Vector target;
  Vector class_weight;
  float* totals = nullptr;
  Index rows = 0;
  Index classes = 0;
  Index ignore_index = 0;
  float smoothing = 0;
  float smoothing_per_class = 0;
  float softcap = 0;  ///< 0 for none.
  float inverse_softcap = 0;
  float z_loss = 0;
  bool mean = false;
  bool token_scaling = false;

  [[nodiscard]] WS_HOST_DEVICE bool is_class(Index label) const { return label >= 0 && label < classes; }
  [[nodiscard]] WS_HOST_DEVICE float weight_of(Index label) const { return load_float_or(class_weight, label, 1); }
  [[nodiscard]] WS_HOST_DEVICE RowLabel label(Index row) const {
    RowLabel label{load_integer(target, row), 1, totals[kLossScale], totals[kZLossScale], totals[kClassWeightSum]};
    if (class_weight && is_class(label.target)) label.weight = load_float(class_weight, label.target);
    return label;
  }
  [[nodiscard]] WS_HOST_DEVICE float cap(float logit) const {
    return softcap > 0 ? softcap * tanhf(logit * inverse_softcap) : logit;
  }
  /// The cap's derivative. Needs a cap.
  [[nodiscard]] WS_HOST_DEVICE float cap_slope(float z) const {
    const float ratio = z * inverse_softcap;
    return 1.0F - (ratio * ratio);
  }
};

/// What one pass over a row finds. The maximum is kept apart from the sum, so that logits far from 0 lose
/// no precision.
struct RowSummary {
  float max = 0;
  float sum = 0;     ///< Of exp(z - max).
  float picked = 0;  ///< The target's z.
  float spread = 0;  ///< Of weight · (max - z). Needed with label smoothing.
  Index argmax = 0;
};

/// The gradient at z is probability · exp(z - max) - smoothing · weight, less `picked` at the target.
struct RowGradient {
  float max = 0;
  float probability = 0;
  float smoothing = 0;
  float picked = 0;
};

/// The loss of a row that is not ignored. A target that is no class makes everything NaN.
class RowLoss {
 public:
  WS_HOST_DEVICE RowLoss(const LossSetting& setting, const RowLabel& label, const RowSummary& row)
      : setting_(setting), label_(label), row_(row), scale_(setting.is_class(label.target) ? 1.0F : NAN) {
    if (setting.token_scaling) scale_ *= expf(row.picked - row.max) / row.sum;
  }

  [[nodiscard]] WS_HOST_DEVICE float z_loss() const {
    if (setting_.z_loss == 0) return 0.0F * scale_;
    return scale_ * setting_.z_loss * log_sum_exp() * log_sum_exp() * label_.z_loss_scale;
  }

  /// Includes z_loss().
  [[nodiscard]] WS_HOST_DEVICE float loss() const {
    float loss = hard() * ((row_.max - row_.picked) + logf(row_.sum));
    if (setting_.smoothing > 0) {
      loss += setting_.smoothing_per_class * (row_.spread + (label_.class_weight_sum * logf(row_.sum)));
    }
    return (scale_ * loss * label_.loss_scale) + z_loss();
  }

  [[nodiscard]] WS_HOST_DEVICE RowGradient gradient(float upstream) const {
    const float scale = upstream * scale_;
    RowGradient gradient{.max = row_.max};
    gradient.picked = scale * label_.loss_scale * hard();
    gradient.smoothing = scale * label_.loss_scale * setting_.smoothing_per_class;
    float mass = gradient.picked + (gradient.smoothing * label_.class_weight_sum);
    if (setting_.z_loss != 0) mass += scale * 2.0F * setting_.z_loss * log_sum_exp() * label_.z_loss_scale;
    gradient.probability = mass * fast_reciprocal(row_.sum);
    return gradient;
  }

 private:
  /// The weight of the target's own term.
  [[nodiscard]] WS_HOST_DEVICE float hard() const { return (1.0F - setting_.smoothing) * label_.weight; }
  [[nodiscard]] WS_HOST_DEVICE float log_sum_exp() const { return row_.max + logf(row_.sum); }

  const LossSetting& setting_;
  RowLabel label_;
  RowSummary row_;
  float scale_;
};

}  // namespace warpsmith
