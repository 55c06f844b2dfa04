#pragma once

// What the backends of swiglu_backward_quantize receive.

#include "quant/cast.hpp"

namespace warpsmith::quant {

struct SwigluBackwardCall {
  Encoded x;
  Matrix grad_y;
  RowWeights weights;
  float limit;
  Matrix y;
  Matrix grad_x;
  Encoded cast;  ///< With no data if it is not wanted.
  Matrix grad_weights;

  /// Takes a row's sum of grad_y times the unweighted result.
  WS_HOST_DEVICE void set_grad_weight(Index row, float sum) const {
    if (!grad_weights) return;
    const Index slot = weights.slot(row);
    if (slot >= 0 && slot < grad_weights.size()) RowWeights::at(grad_weights, slot) = sum;
  }
};

/// Zeroes the weights' gradient, for the slots that no row has.
struct ClearingWeights {
  Matrix grad_weights;

  [[nodiscard]] Index count() const { return grad_weights.size(); }
  WS_HOST_DEVICE void operator()(Index slot) const { RowWeights::at(grad_weights, slot) = 0.0F; }
};

struct SwigluBackwardKernels {
  void (*backward)(const SwigluBackwardCall&, const Target&);
};

extern const SwigluBackwardKernels kSwigluBackwardCpu;
extern const SwigluBackwardKernels kSwigluBackwardCuda;

}  // namespace warpsmith::quant
