#pragma once

// The passes over fn, for both backends.

#include "formats/array.hpp"
#include "mhc/steps.hpp"

namespace warpsmith::mhc {

/// A call takes one padded column of a few rows.
struct WeighPass {
  static constexpr int kRows = 8;
  Weigh step;

  [[nodiscard]] Index count() const { return step.shape.padded_mixes() / kRows * step.shape.padded_columns(); }

  WS_HOST_DEVICE void operator()(Index index) const {
    const Shape& shape = step.shape;
    const Index padded = index % shape.padded_columns();
    const Index first = index / shape.padded_columns() * kRows;
    const Index within = padded % shape.padded_width();
    const Index column = (padded / shape.padded_width() * shape.width) + within;
    const bool real = within < shape.width;
    Floats<kRows> values;
    for (int k = 0; k < kRows; ++k)
      values[k] = real && first + k < shape.mixes ? step.fn.get(first + k, 0, column) : 0;
    const float weight = real ? step.norm_weight.get_or(0, 0, column, 1.0F) : 0.0F;
    for (int k = 0; k < kRows; ++k)
      step.weights[((first + k) * shape.padded_columns()) + padded] = values[k] * weight;
  }
};

/// A call takes one element of grad_norm_weight, as row 0, or of grad_fn.
struct WeighBackwardPass {
  WeighBackward step;

  [[nodiscard]] Index count() const {
    const Shape& shape = step.forward.shape;
    return (shape.mixes + 1) * (shape.streams * shape.width);
  }

  WS_HOST_DEVICE void operator()(Index index) const {
    const Shape& shape = step.forward.shape;
    const Index row = index / (shape.streams * shape.width);
    const Index column = index % (shape.streams * shape.width);
    const Index padded = (column / shape.width * shape.padded_width()) + (column % shape.width);
    if (row > 0 && step.grad_fn) {
      step.grad_fn.set(row - 1, 0, column,
                       total(row - 1, padded) * step.forward.norm_weight.get_or(0, 0, column, 1));
    } else if (row == 0 && step.grad_norm_weight) {
      float sum = 0;
      for (int mix = 0; mix < shape.mixes; ++mix) sum += total(mix, padded) * step.forward.fn.get(mix, 0, column);
      step.grad_norm_weight.set(0, 0, column, sum);
    }
  }

  [[nodiscard]] WS_HOST_DEVICE float total(Index mix, Index padded) const {
    const Shape& shape = step.forward.shape;
    float sum = 0;
    for (Index part = 0; part < step.parts; ++part) {
      sum += step.grad_weights[(((part * shape.padded_mixes()) + mix) * shape.padded_columns()) + padded];
    }
    return sum;
  }
};

}  // namespace warpsmith::mhc
