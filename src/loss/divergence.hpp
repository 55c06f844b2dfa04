#pragma once

// What the backends of kl_div and jsd receive.

#include "core/operands.hpp"
#include "core/target.hpp"
#include "loss/divergence_math.hpp"
#include "warpsmith/divergence.hpp"

namespace warpsmith {

struct DivergenceInputs {
  Rows own;
  Rows other;
  Divergence divergence;
  RowMask mask;

  [[nodiscard]] DivergenceInputs swapped() const { return {other, own, divergence.swapped(), mask}; }
};

/// A backend leaves up to this many FP64 partial sums at the start of the workspace.
inline constexpr Index kDivergencePartials = 8192;

/// Adds the partial sums and counts the kept rows.
struct DivergenceTotal {
  struct Sums {
    double terms = 0;
    double kept = 0;

    WS_HOST_DEVICE Sums operator+(const Sums& other) const { return {terms + other.terms, kept + other.kept}; }
  };

  double* partials = nullptr;
  Index partial_count = 0;
  RowMask mask;
  Index labelled_rows = 0;
  double divisor = 1;  ///< Where there are no labels.
  float* loss = nullptr;
  float* weight = nullptr;  ///< Gets what the sum was multiplied by, unless it is null.

  [[nodiscard]] Index count() const { return greater(partial_count, labelled_rows); }

  [[nodiscard]] WS_HOST_DEVICE Sums terms(Index index) const {
    return {index < partial_count ? partials[index] : 0, index < labelled_rows && mask.keeps(index) ? 1.0 : 0.0};
  }

  WS_HOST_DEVICE void finish(const Sums& sums) const {
    const double reciprocal = 1 / greater(mask.labels ? sums.kept : divisor, 1);
    *loss = static_cast<float>(sums.terms * reciprocal);
    if (weight != nullptr) *weight = static_cast<float>(reciprocal);
  }
};

/// Writes each element's term to the float32 `terms`, or else their total.
struct DivergenceForwardCall {
  DivergenceInputs inputs;
  Rows terms;
  DivergenceTotal total;
};

/// grad_own is the slope times the float32 `upstream` of each element, or else times factor().
struct DivergenceBackwardCall {
  DivergenceInputs inputs;
  Rows upstream;
  const float* grad_loss = nullptr;
  const float* row_weight = nullptr;
  float scale = 1;  ///< Where there is no row_weight.
  Rows grad_own;

  [[nodiscard]] WS_HOST_DEVICE float factor() const {
    return *grad_loss * (row_weight == nullptr ? scale : *row_weight);
  }
};

struct DivergenceKernels {
  void (*forward)(const DivergenceForwardCall&, const Target&);
  void (*backward)(const DivergenceBackwardCall&, const Target&);
};

extern const DivergenceKernels kDivergenceCpu;
extern const DivergenceKernels kDivergenceCuda;

}  // namespace warpsmith
