#pragma once

// Cross-entropy from a head's exponentials: the steps of a row, which the backends share.

#include "formats/powers.hpp"
#include "loss/cross_entropy.hpp"
#include "quant/runs.hpp"
#include "warpsmith/gemm.hpp"

namespace warpsmith {

struct ExponentialsCall {
  CrossEntropyCall loss;  ///< Without logits.
  Rows powers;
  Rows more_powers;
  Rows runs;  ///< A shift and a sum in turn.
  Vector picked;
  Vector row_scale;
  quant::Encoded cast;  ///< In place of the powers, if it has data.
};

/// The peak is the greatest `run_peak` and `picked`, and the total the sum of each `run_share`. With those,
/// multiply each run by its `run_factor`, and then `finish`.
class ExponentialsRow {
  using Codec = Float8Codec<Float8E4M3>;

  [[nodiscard]] WS_HOST_DEVICE float& cast_scale(Index run) const {
    return static_cast<float*>(call_.cast.scales)[call_.cast.scale_offset(row_, run * kRowDotColumns)];
  }

  [[nodiscard]] WS_HOST_DEVICE auto codes(Index run, int first) const {
    return quant::run_bytes<quant::kRun>(Codec{}, call_.cast, row_, (run * kRowDotColumns) + first);
  }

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

  /// Of powers that are cast, so that only a factor of 0 changes codes.
  WS_HOST_DEVICE void rescale_cast(Index run, float factor) const {
    cast_scale(run) = rescaled(cast_scale(run), factor);
    for (int i = 0; factor == 0 && i < kRowDotColumns; i += quant::kRun) codes(run, i).store({});
  }

  WS_HOST_DEVICE void finish(float peak, float total) const {
    const float own = exp2f(picked_ - peak);
    const RowSummary summary{.max = logit_of(peak), .others = total, .picked = logit_of(picked_)};
    call_.loss.write_row(row_, label_, summary);
    auto& scale = call_.row_scale.at<float>(row_);
    scale = 0;
    if (is_ignored()) return;

    const float upstream = load_float_or(call_.loss.upstream, row_, 1.0F);
    const RowLoss loss(call_.loss.setting, label_, summary);
    const RowGradient gradient = loss.gradient(upstream);
    // A z-loss can cancel the other classes' gradient, and the target's must still be a multiple of it.
    const float least = fabsf(loss.target_weight(upstream)) * 0x1p-24F / summary.sum();
    const float probability = fabsf(gradient.probability) < least ? least : gradient.probability;
    const float unit = probability * exp2f(shift_for(peak) - peak);
    if (fabsf(unit) < 0x1p-126F) return;
    scale = unit;
    if (!has_class()) return;
    const float exact = gradient.at_target(probability * own) / unit;
    if (call_.cast.data != nullptr) {
      cast_with_target(exact);
      return;
    }
    // The target has the largest gradient, so the scale takes up its rounding and leaves that to the others.
    const BFloat16 rounded = from_float<BFloat16>(exact);
    *power(label_.target) = rounded;
    if (fabsf(exact) >= 0x1p-126F) scale *= exact / to_float(rounded);
  }

 private:
  /// Casts the target's block again, with its power. All the loads come first, since one thread does this.
  WS_HOST_DEVICE void cast_with_target(float power) const {
    using quant::kRun;
    constexpr int kParts = kRowDotColumns / kRun;
    const Index run = label_.target / kRowDotColumns;
    const auto place = static_cast<int>(label_.target % kRowDotColumns);
    const float before = cast_scale(run);
    array<Words<kRun / 4>, kParts> words;
#pragma unroll
    for (int part = 0; part < kParts; ++part) words[part] = codes(run, part * kRun).load();
    // The old scale bounds the other powers.
    const float amax = float_of(greater(bits_of(fabsf(power)), bits_of(before * Codec::kMax)));
    const BlockScale scale = call_.cast.scaling.choose(amax);
    cast_scale(run) = float_of(scale.stored);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Floats<kRun> values = Codec::decode<kRun>(words[part]);
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        values[i] = ((part * kRun) + i == place ? power : values[i] * before) * scale.multiplier;
      codes(run, part * kRun).store(Codec::encode<kRun>(values));
    }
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
