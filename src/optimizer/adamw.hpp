#pragma once

#include <cmath>
#include <span>

#include "core/operands.hpp"
#include "core/target.hpp"
#include "formats/fast_math.hpp"
#include "formats/philox.hpp"
#include "formats/stochastic.hpp"
#include "quant/encoded.hpp"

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

/// What the tensors of a call share.
struct AdamWSettings {
  Average first;
  Average second;
  float lr = 0;
  float eps = 0;
  float weight_decay = 0;
  const float* device_lr = nullptr;
  const float* grad_scale = nullptr;
  const float* found_inf = nullptr;

  [[nodiscard]] WS_HOST_DEVICE bool skips() const { return found_inf != nullptr && *found_inf != 0; }
};

struct AdamWOperands {
  Rows parameter;
  Rows gradient;
  Rows exp_avg;
  Rows exp_avg_sq;
  const float* step = nullptr;
  std::uint64_t key = 0;

  [[nodiscard]] WS_HOST_DEVICE Index size() const { return parameter.count * parameter.width; }
  [[nodiscard]] bool dense() const {
    return parameter.dense() && gradient.dense() && exp_avg.dense() && exp_avg_sq.dense();
  }

  /// Calls `body(T{}, Moment{})` with the element types of the parameter and of its moments.
  template <class Body>
  void with_types(const Body& body) const {
    if (exp_avg.dtype != parameter.dtype) return body(Float16{}, BFloat16{});
    with_float_type(parameter.dtype, [&](auto type) { body(type, type); });
  }
};

/// A dense matrix of whole tiles, and what is written beside it. Each of those is absent if it has no data.
struct AdamWCastOperands : AdamWOperands {
  BFloat16* copy = nullptr;
  quant::Encoded rowwise;  ///< The parameter's own part, as is the next.
  quant::Encoded columnwise;
};

struct AdamWCall {
  AdamWSettings settings;
  std::span<const AdamWOperands> tensors;
  std::span<const AdamWCastOperands> cast_tensors;
};

/// Elements that share one draw of random numbers, of which each takes a word.
inline constexpr int kDrawElements = 4;

/// The arithmetic that the backends share, for one tensor.
template <class T, class Moment>
class AdamWStep {
 public:
  WS_HOST_DEVICE AdamWStep(const AdamWSettings& settings, float step, std::uint64_t key)
      : settings_(settings),
        key_(key),
        number_(bits_of(step)),
        lr_(settings.device_lr != nullptr ? *settings.device_lr : settings.lr),
        unscale_(settings.grad_scale != nullptr ? 1.0F / *settings.grad_scale : 1.0F),
        size_(lr_ / settings.first.weight_after(step)),
        correction_(reciprocal_sqrt(settings.second.weight_after(step))) {}

  /// For the elements from `first` on, which is a multiple of kDrawElements.
  [[nodiscard]] WS_HOST_DEVICE Words<kDrawElements> draw(Index first) const {
    return sizeof(T) == 2 ? philox_draw(key_, number_, first) : Words<kDrawElements>{};
  }

  /// Leaves values that their types hold exactly.
  WS_HOST_DEVICE void apply(float& parameter, float gradient, float& exp_avg, float& exp_avg_sq,
                            std::uint32_t noise) const {
    gradient *= unscale_;
    const float mean = settings_.first.with(exp_avg, gradient);
    const float square = settings_.second.with(exp_avg_sq, gradient * gradient);
    const float move = size_ * mean * fast_reciprocal(fmaf(fast_sqrt(square), correction_, settings_.eps));
    // Each rounding has 16 uniform bits, so each is unbiased. The byte that decides most is another for each.
    parameter =
        round_stochastically<T>(parameter - fmaf(lr_ * settings_.weight_decay, parameter, move), noise >> 16U);
    exp_avg = round_stochastically<Moment>(mean, (noise >> 8U) & 0xFFFFU);
    exp_avg_sq = round_stochastically<Moment>(square, noise & 0xFFFFU);
  }

 private:
  const AdamWSettings& settings_;
  std::uint64_t key_;
  std::uint32_t number_;
  float lr_;
  float unscale_;
  float size_;
  float correction_;
};

/// A pass over a tensor of any layout, in chunks of `Length` elements.
template <class T, class Moment, Index Length>
struct AdamWPass {
  static_assert(Length % kDrawElements == 0);

  AdamWSettings settings;
  AdamWOperands x;

  [[nodiscard]] Index count() const { return ceil_div(x.size(), Length); }

  WS_HOST_DEVICE void operator()(Index chunk) const {
    if (settings.skips()) return;
    const AdamWStep<T, Moment> step(settings, *x.step, x.key);
    const Index end = lesser((chunk + 1) * Length, x.size());
    Index row = chunk * Length / x.parameter.width;
    Index column = chunk * Length % x.parameter.width;
    const auto at = [&]<class Element>(Element, const Rows& rows) -> Element& {
      return static_cast<Element*>(rows.data)[rows.offset(row) + (column * rows.column_stride)];
    };
    for (Index first = chunk * Length; first < end; first += kDrawElements) {
      const Words<kDrawElements> noise = step.draw(first);
      for (int i = 0; i < kDrawElements && first + i < end; ++i) {
        float parameter = to_float(at(T{}, x.parameter));
        float mean = to_float(at(Moment{}, x.exp_avg));
        float square = to_float(at(Moment{}, x.exp_avg_sq));
        step.apply(parameter, to_float(at(T{}, x.gradient)), mean, square, noise[i]);
        at(T{}, x.parameter) = from_float<T>(parameter);
        at(Moment{}, x.exp_avg) = from_float<Moment>(mean);
        at(Moment{}, x.exp_avg_sq) = from_float<Moment>(square);
        if (++column < x.parameter.width) continue;
        column = 0;
        ++row;
      }
    }
  }
};

struct AdamWKernels {
  void (*update)(const AdamWCall&, const Target&);
};

extern const AdamWKernels kAdamWCuda;

}  // namespace warpsmith
