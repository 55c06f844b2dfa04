#pragma once

// What the backends of reduce receive, and the factors that they share.

#include "core/target.hpp"
#include "formats/fp8.hpp"
#include "routing/ids.hpp"
#include "warpsmith/routing.hpp"

namespace warpsmith {

/// The forward pass has no gradients, and the backward pass no y.
struct SlotSumCall {
  Matrix x;
  Matrix positions;
  Matrix weights;
  Vector row_scales;
  Vector scale;
  Matrix y;
  Matrix grad_y;
  int* uses = nullptr;
  Matrix grad_x;
  Matrix grad_weights;

  [[nodiscard]] WS_HOST_DEVICE float row_scale(Index row) const {
    return row_scales ? row_scales.at<float>(row) : 1.0F;
  }
  [[nodiscard]] WS_HOST_DEVICE float final_scale() const { return scale ? scale.at<float>(0) : 1.0F; }

  /// What slot k of the token multiplies its row by.
  [[nodiscard]] WS_HOST_DEVICE float factor(Index token, Index k, Index row) const {
    return (weights ? weights.number(token, k) : 1.0F) * row_scale(row);
  }
};

struct ReduceKernels {
  void (*forward)(const SlotSumCall&, const Target&);
  void (*backward)(const SlotSumCall&, const Target&);
};

extern const ReduceKernels kReduceCpu;
extern const ReduceKernels kReduceCuda;

}  // namespace warpsmith
