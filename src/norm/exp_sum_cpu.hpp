#pragma once

#include <cfloat>
#include <cmath>

#include "core/base.hpp"

namespace warpsmith {

/// The denominator of a softmax.
struct RowExpSum {
  float max = -FLT_MAX;  ///< Finite, so that a run of -inf adds 0 and not NaN.
  double sum = 0;        ///< Of exp(value - max).

  /// On the CPU, from `value_at(column)`.
  template <class Values>
  static RowExpSum of(Index width, const Values& value_at) {
    RowExpSum result;
    for (Index j = 0; j < width; ++j) result.max = greater(value_at(j), result.max);
    for (Index j = 0; j < width; ++j) result.sum += std::exp(value_at(j) - result.max);
    return result;
  }
};

}  // namespace warpsmith
