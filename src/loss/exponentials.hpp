#pragma once

// Cross-entropy from a head's exponentials: the steps of a row, which the backends share.

#include "formats/powers.hpp"
#include "loss/cross_entropy.hpp"
#include "quant/decode_run.hpp"
#include "quant/encode_run.hpp"
#include "warpsmith/gemm.hpp"

namespace warpsmith {

struct ExponentialsCall {
  CrossEntropyCall loss;  ///< Without logits.
  Rows powers;
  Rows more_powers;
  Rows runs;  ///< A shift and a sum in turn.
  Vector picked;
  Vector row_scale;
  quant::Encoded cast;  ///< In place of the powers and row_scale.

  [[nodiscard]] WS_HOST_DEVICE bool is_cast() const { return cast.data != nullptr; }
};

/// The peak is the greatest `run_peak` and `picked`, and the total the sum of each `run_share`. With those,
/// multiply each run by its `run_factor` or else `finish_cast` it, and then `finish`.
class ExponentialsRow {
 public:
  WS_HOST_DEVICE ExponentialsRow(const ExponentialsCall& call, Index row)
      : call_(call),
        row_(row),
        runs_(static_cast<const float*>(call.runs.data) + (row * call.runs.row_stride)),
        label_(call.loss.setting.label(row)),
        picked_(has_class() ? call.picked.at<float>(row) : -INFINITY) {}

  [[nodiscard]] WS_HOST_DEVICE Index run_count() const { return call_.runs.width / 2; }
  [[nodiscard]] WS_HOST_DEVICE float picked() const { return picked_; }
  [[nodiscard]] WS_HOST_DEVICE float run_peak(Index run) const { return shift(run) + log2f(sum(run)); }

  [[nodiscard]] WS_HOST_DEVICE float run_share(Index run, float peak) const {
    return sum(run) == 0 ? 0.0F : sum(run) * exp2f(shift(run) - peak);
  }

  /// A power of two that gives the run its row's shift. An ignored row's scale is 0, which would keep its NaNs.
  [[nodiscard]] WS_HOST_DEVICE float run_factor(Index run, float peak) const {
    if (is_ignored()) return sum(run) < INFINITY ? 1.0F : 0.0F;
    if (sum(run) == 0 || shift(run) == shift_for(peak)) return 1.0F;
    return ldexpf(1.0F, static_cast<int>(fminf(fmaxf(shift(run) - shift_for(peak), -200.0F), 200.0F)));
  }

  WS_HOST_DEVICE static float rescaled(float power, float factor) { return factor == 0 ? 0.0F : power * factor; }

  [[nodiscard]] WS_HOST_DEVICE BFloat16* power(Index column) const {
    const bool is_first = column < call_.powers.width;
    const Rows& band = is_first ? call_.powers : call_.more_powers;
    return static_cast<BFloat16*>(band.data) + (row_ * band.row_stride) + column -
           (is_first ? 0 : call_.powers.width);
  }

  /// The logits' gradient is `unit` times a rescaled power, but at the target.
  struct Gradient {
    float unit = 0;
    float at_target = 0;
  };

  [[nodiscard]] WS_HOST_DEVICE Gradient gradient(float peak, float total) const {
    if (is_ignored()) return {};
    const RowSummary sums = summary(peak, total);
    const float upstream = load_float_or(call_.loss.upstream, row_, 1.0F);
    const RowLoss loss(call_.loss.setting, label_, sums);
    const RowGradient terms = loss.gradient(upstream);
    // A z-loss can cancel the other classes' gradient, and the target's must still be a multiple of it.
    const float least = fabsf(loss.target_weight(upstream)) * 0x1p-24F / sums.sum();
    const float probability = fabsf(terms.probability) < least ? least : terms.probability;
    const float unit = probability * exp2f(shift_for(peak) - peak);
    if (fabsf(unit) < 0x1p-126F) return {};
    return {unit, terms.at_target(probability * exp2f(picked_ - peak))};
  }

  /// Writes the loss, and beside powers that are not cast, the row's scale and the target's power.
  WS_HOST_DEVICE void finish(float peak, float total) const {
    call_.loss.write_row(row_, label_, summary(peak, total));
    if (call_.is_cast()) return;
    const auto [unit, at_target] = gradient(peak, total);
    auto& scale = call_.row_scale.at<float>(row_);
    scale = unit;
    if (unit == 0 || !has_class()) return;
    // The target has the largest gradient, so the scale takes up its rounding and leaves that to the others.
    const float exact = at_target / unit;
    const BFloat16 rounded = from_float<BFloat16>(exact);
    *power(label_.target) = rounded;
    if (fabsf(exact) >= 0x1p-126F) scale *= exact / to_float(rounded);
  }

  /// Turns a run of cast powers into the gradient. Only the target's codes change, and an ignored row's NaNs.
  WS_HOST_DEVICE void finish_cast(Index run, float peak, const Gradient& gradient) const {
    using quant::kRun;
    const quant::Encoded& cast = call_.cast;
    const Index first = run * kRowDotColumns;
    const Index offset = cast.scale_offset(row_, first);
    const float factor = run_factor(run, peak);
    const float scale = rescaled(float_of(cast.load_scale(offset)), factor) * gradient.unit;
    const bool has_target = has_class() && label_.target / kRowDotColumns == run;
    if (!has_target && !(is_ignored() && factor == 0)) return cast.store_scale(offset, bits_of(scale));

    const auto values = [&](Index step) {
      const Floats<kRun> codes = quant::CodedRun<kRun>::load(cast, row_, step, offset).unscaled(Element::kE4M3);
      Floats<kRun> made;
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        made[i] = step + i == label_.target ? gradient.at_target : rescaled(codes[i], scale);
      return made;
    };
    std::uint32_t amax = 0;
    for (Index step = first; step < first + kRowDotColumns; step += kRun) {
      for (const float value : values(step)) amax = greater(amax, bits_of(fabsf(value)));
    }
    const float multiplier = cast.settle(cast.scaling, false, float_of(amax), offset, true);
    for (Index step = first; step < first + kRowDotColumns; step += kRun) {
      quant::store_run<kRun>(cast, row_, step, values(step), multiplier);
    }
  }

 private:
  [[nodiscard]] WS_HOST_DEVICE RowSummary summary(float peak, float total) const {
    return {.max = logit_of(peak), .others = total, .picked = logit_of(picked_)};
  }
  [[nodiscard]] WS_HOST_DEVICE bool is_ignored() const { return label_.target == call_.loss.setting.ignore_index; }
  [[nodiscard]] WS_HOST_DEVICE bool has_class() const { return call_.loss.setting.is_class(label_.target); }
  [[nodiscard]] WS_HOST_DEVICE float shift(Index run) const { return runs_[2 * run]; }
  [[nodiscard]] WS_HOST_DEVICE float sum(Index run) const { return runs_[(2 * run) + 1]; }

  const ExponentialsCall& call_;
  Index row_;
  const float* runs_;
  RowLabel label_;
  float picked_;
};

void finish_exponentials_on_cpu(const ExponentialsCall& call, const Target& target);
void finish_exponentials_on_gpu(const ExponentialsCall& call, const Target& target);

}  // namespace warpsmith
