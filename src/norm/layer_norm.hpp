#pragma once

// What the backends of layer_norm receive.

#include "core/operands.hpp"
#include "core/target.hpp"

namespace warpsmith {

/// A row of the `statistics` tensor.
struct RowMoments {
  float mean;
  float rstd;

  static WS_HOST_DEVICE RowMoments& in(const Rows& statistics, Index row) {
    return *reinterpret_cast<RowMoments*>(static_cast<float*>(statistics.data) + (row * statistics.row_stride));
  }

  [[nodiscard]] WS_HOST_DEVICE float normalised(float x) const { return (x - mean) * rstd; }
};

struct LayerNormForwardCall {
  Rows x;
  Vector weight;
  Vector bias;
  Rows y;
  Rows statistics;
  float eps = 0;
};

struct LayerNormBackwardCall {
  Rows x;
  Rows grad_y;
  Vector weight;
  Rows statistics;
  Rows grad_x;
  Vector grad_weight;
  Vector grad_bias;
  void* workspace = nullptr;
};

struct LayerNormKernels {
  void (*forward)(const LayerNormForwardCall&, const Target&);
  Index (*workspace_bytes)(const LayerNormBackwardCall&, const Target&);
  void (*backward)(const LayerNormBackwardCall&, const Target&);
};

extern const LayerNormKernels kLayerNormCpu;
extern const LayerNormKernels kLayerNormCuda;
extern const LayerNormKernels kLayerNormSm90;

}  // namespace warpsmith
