#pragma once

// The arithmetic of kl_div and jsd that every backend shares. `own` is the side whose slope is taken, and T says
// how exact the results must be.

#include <cfloat>

#include "formats/elements.hpp"
#include "formats/math_for.hpp"

namespace warpsmith {

/// Both sides are log-probabilities, unless the name says otherwise.
enum class Measure : std::uint8_t {
  kMixture,             ///< The generalised JSD.
  kFromOwn,             ///< KL(own ‖ other).
  kFromOther,           ///< KL(other ‖ own).
  kFromOwnProbability,  ///< KL(own ‖ other), where own is a probability.
  kFromOtherProbability,
};

template <Measure Which>
using MeasureTag = std::integral_constant<Measure, Which>;

/// Calls `body(MeasureTag<measure>{})`. `measure` must be one of those listed.
WS_CALLS_EITHER_SIDE
template <Measure First, Measure... Rest, class Body>
WS_HOST_DEVICE void with_measure_of(Measure measure, const Body& body) {
  if constexpr (sizeof...(Rest) == 0) {
    body(MeasureTag<First>{});
  } else if (measure == First) {
    body(MeasureTag<First>{});
  } else {
    with_measure_of<Rest...>(measure, body);
  }
}

WS_CALLS_EITHER_SIDE
template <class Body>
WS_HOST_DEVICE void with_measure(Measure measure, const Body& body) {
  with_measure_of<Measure::kMixture, Measure::kFromOwn, Measure::kFromOther, Measure::kFromOwnProbability,
                  Measure::kFromOtherProbability>(measure, body);
}

/// For the measures that Divergence::jsd gives.
WS_CALLS_EITHER_SIDE
template <class Body>
WS_HOST_DEVICE void with_jsd_measure(Measure measure, const Body& body) {
  with_measure_of<Measure::kMixture, Measure::kFromOwn, Measure::kFromOther>(measure, body);
}

/// What one element adds to a divergence, and its derivative by `own`.
struct DivergenceTerm {
  float value;
  float slope;
};

struct Divergence {
  Measure measure = Measure::kMixture;
  float own_share = 0;  ///< Of the mixture.
  float other_share = 0;
  float least = 0;  ///< The least probability whose logarithm is taken.

  /// As the student sees it.
  static Divergence jsd(float beta) {
    if (beta == 0 || beta == 1) return {beta == 0 ? Measure::kFromOther : Measure::kFromOwn};
    return {Measure::kMixture, 1 - beta, greater(beta, FLT_MIN)};
  }

  static Divergence kl(bool log_target, float eps) {
    return {.measure = log_target ? Measure::kFromOther : Measure::kFromOtherProbability,
            .least = greater(eps, FLT_MIN)};
  }

  /// The same divergence as the other side sees it.
  [[nodiscard]] Divergence swapped() const {
    Divergence result{measure, other_share, own_share, least};
    if (measure == Measure::kFromOwn) result.measure = Measure::kFromOther;
    if (measure == Measure::kFromOther) result.measure = Measure::kFromOwn;
    if (measure == Measure::kFromOwnProbability) result.measure = Measure::kFromOtherProbability;
    if (measure == Measure::kFromOtherProbability) result.measure = Measure::kFromOwnProbability;
    return result;
  }

  [[nodiscard]] bool slope_reads_own() const {
    return measure != Measure::kFromOther && measure != Measure::kFromOtherProbability;
  }

  template <class T, Measure Which>
  [[nodiscard]] WS_HOST_DEVICE DivergenceTerm term(MeasureTag<Which> /*measure*/, float own, float other) const {
    if constexpr (Which == Measure::kMixture) {
      return mixture<T>(own, other);
    } else {
      constexpr bool kOwnWeighs = Which == Measure::kFromOwn || Which == Measure::kFromOwnProbability;
      constexpr bool kLogs = Which == Measure::kFromOwn || Which == Measure::kFromOther;
      const float given = kOwnWeighs ? own : other;
      const float log_q = kOwnWeighs ? other : own;
      const float p = kLogs ? exp_for<T>(given) : given;
      const float log_ratio = (kLogs ? given : log_for<T>(fmaxf(p, least))) - log_q;
      const float value = p == 0 && !std::isnan(log_q) ? 0.0F : p * log_ratio;
      if constexpr (!kOwnWeighs) return {value, -p};
      return {value, kLogs ? value + p : log_ratio + (p >= least ? 1.0F : 0.0F)};
    }
  }

 private:
  // Everything is relative to the larger probability, so nothing that underflows has its logarithm taken. The value
  // and the slope each take three transcendental functions, and four together.
  template <class T>
  [[nodiscard]] WS_HOST_DEVICE DivergenceTerm mixture(float own, float other) const {
    constexpr float kDeepest = 1e30F;  // Stands for -inf, whose differences would be NaN.
    own = -min_keeping_nan(-own, kDeepest);
    other = -min_keeping_nan(-other, kDeepest);
    const float lead = own - other;
    const bool leads = lead >= 0;
    const float lesser_part = (leads ? other_share : own_share) * exp_for<T>(-fabsf(lead));
    const float mixed = (leads ? own_share : other_share) + lesser_part;
    const float log_mixed = log_for<T>(mixed);
    return {exp_for<T>(fmaxf(own, other)) * -((lesser_part * fabsf(lead)) + (mixed * log_mixed)),
            own_share * exp_for<T>(own) * (fminf(lead, 0.0F) - log_mixed)};
  }
};

/// Which rows count.
struct RowMask {
  Vector labels;
  Index ignore_index = 0;

  [[nodiscard]] WS_HOST_DEVICE bool keeps(Index row) const {
    return !labels || load_integer(labels, row) != ignore_index;
  }
};

}  // namespace warpsmith
