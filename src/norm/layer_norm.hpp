#pragma once

// What the backends of layer_norm receive.

#include "core/operands.hpp"
#include "core/target.hpp"

namespace warpsmith {

struct LayerNormForwardCall {
  Rows x;
  Vector weight;
  Vector bias;
  Rows y;
  float eps = 0;
};

struct LayerNormBackwardCall {
  Rows x;
  Rows grad_y;
  Vector weight;
  Rows grad_x;
  Vector grad_weight;
  Vector grad_bias;
  float eps = 0;
  void* workspace = nullptr;

  [[nodiscard]] bool sums_columns() const { return grad_weight || grad_bias; }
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
