#pragma once

#include "formats/fast_math.hpp"
#include "routing/ranking.hpp"
#include "warpsmith/routing.hpp"

namespace warpsmith {

WS_HOST_DEVICE float logistic(float logit) { return 1.0F / (1.0F + expf(-logit)); }

/// The score of a logit under sigmoid or sqrtsoftplus, which need nothing else from the row.
WS_HOST_DEVICE float lone_score(Scoring scoring, float logit) {
  if (scoring == Scoring::kSigmoid) return logistic(logit);
  return sqrtf(logit > 20.0F ? logit : log1pf(expf(logit)));
}

/// Turns the logits of one row into scores.
class RowScores {
 public:
  template <class Team>
  WS_HOST_DEVICE RowScores(const Team& team, const TeamRow<Team>& logits, Scoring scoring) : scoring_(scoring) {
    if (scoring != Scoring::kSoftmax) return;
    float largest = -INFINITY;
    logits.for_each([&](int /*expert*/, float logit) { largest = fmaxf(largest, logit); });
    largest = from_key(team.max(to_key(largest)));
    float sum = 0;
    logits.for_each([&](int /*expert*/, float logit) { sum += fast_exp(logit - largest); });
    largest_ = largest;
    inverse_sum_ = 1.0F / team.sum(sum);
  }

  /// Softmax by fast_exp, whose relative error grows only where the result is too small to matter in a sum.
  [[nodiscard]] WS_HOST_DEVICE float rough_probability(float logit) const {
    return fast_exp(logit - largest_) * inverse_sum_;
  }

  [[nodiscard]] WS_HOST_DEVICE float score(float logit) const {
    return scoring_ == Scoring::kSoftmax ? expf(logit - largest_) * inverse_sum_ : lone_score(scoring_, logit);
  }

  /// The score's derivative by its own logit, without the part that softmax's denominator adds to every logit.
  [[nodiscard]] WS_HOST_DEVICE float slope(float logit, float score) const {
    if (scoring_ == Scoring::kSoftmax) return score;
    if (scoring_ == Scoring::kSigmoid) return score * logistic(-logit);
    return score == 0 ? 0.0F : logistic(logit) / (2.0F * score);
  }

 private:
  Scoring scoring_;
  float largest_ = 0;
  float inverse_sum_ = 0;
};

}  // namespace warpsmith
