#pragma once

// The CPU's cast of any values that `run_at(line, step)` gives a run of, with zeros past the line's end. Each is
// asked for twice, once for its block's amax and once to be encoded, so nothing is buffered.

#include <algorithm>

#include "core/parallel.hpp"
#include "quant/encode_run.hpp"

namespace warpsmith::quant {

/// The greater magnitude. A NaN is the greatest if `keeps_nan`, and is otherwise skipped.
inline float raise_amax(float amax, float value, bool keeps_nan) {
  return std::fabs(value) > amax || (keeps_nan && std::isnan(value)) ? std::fabs(value) : amax;
}

template <class RunAt>
class CpuCast {
 public:
  CpuCast(const Encoded& output, bool given_scales, const Words<4>& random_state, const RunAt& run_at)
      : out_(output), given_scales_(given_scales), random_state_(random_state), run_at_(run_at) {}

  void run() const {
    const Index height = Index{1} << out_.shared.line_shift;
    const Index width = Index{1} << std::max(out_.shared.step_shift, kRunShift);
    const Index across = ceil_div(out_.steps, width);
    parallel_for(ceil_div(out_.lines, height) * across, height * std::min(width, out_.steps), [&](Index index) {
      const Index line = index / across * height;
      const Index step = index % across * width;
      cast({line, std::min(line + height, out_.lines), step, std::min(step + width, out_.steps)});
    });
  }

 private:
  /// What has one amax, or where blocks are one step wide, a run of them.
  struct Patch {
    Index first_line;
    Index end_line;
    Index first_step;
    Index end_step;
  };

  /// For each place in a run.
  [[nodiscard]] Floats<kRun> amaxes(const Patch& patch) const {
    Floats<kRun> amax{};
    for (Index line = patch.first_line; line < patch.end_line; ++line) {
      for (Index step = patch.first_step; step < patch.end_step; step += kRun) {
        const Floats<kRun> values = run_at_(line, step);
        for (int i = 0; i < kRun; ++i) amax[i] = raise_amax(amax[i], values[i], out_.nan_spoils_block());
      }
    }
    if (out_.shared.step_shift == 0) return amax;
    for (int i = 1; i < kRun; ++i) amax[0] = raise_amax(amax[0], amax[i], out_.nan_spoils_block());
    amax.fill(amax[0]);
    return amax;
  }

  void cast(const Patch& patch) const {
    const Floats<kRun> amax = given_scales_ ? Floats<kRun>{} : amaxes(patch);
    for (Index line = patch.first_line; line < patch.end_line; ++line) {
      for (Index step = patch.first_step; step < patch.end_step; step += kRun) encode(line, step, amax);
    }
  }

  void encode(Index line, Index step, const Floats<kRun>& amax) const {
    if (out_.two_level()) {
      cast_two_level_block(out_, given_scales_, random_state_, line, step, run_at_(line, step), amax[0]);
      return;
    }
    const auto settle = [&](int i) {
      return out_.settle(out_.scaling, given_scales_, amax[i], out_.scale_offset(line, step + i), true);
    };
    Floats<kRun> multipliers{};
    if (out_.block.step_shift > 0) {
      multipliers.fill(settle(0));
    } else {
      for (int i = 0; i < kRun && step + i < out_.steps; ++i) multipliers[i] = settle(i);
    }
    if (out_.data != nullptr) store_run<kRun>(out_, line, step, run_at_(line, step), multipliers);
  }

  const Encoded& out_;
  bool given_scales_;
  Words<4> random_state_;
  const RunAt& run_at_;
};

}  // namespace warpsmith::quant
