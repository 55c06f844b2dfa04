#pragma once

// What the backends of the short convolution receive.

#include "core/target.hpp"
#include "engram/streams.hpp"
#include "warpsmith/engram.hpp"

namespace warpsmith::engram {

struct ConvInputs {
  Extent extent;
  StreamRows v;
  const GateStatistics* statistics = nullptr;
  const float* inverse_rms = nullptr;
  StreamRows filter;
  const int* depth = nullptr;
  Index taps = 0;
  Index dilation = 0;

  /// Whether the token `dilation` places back is in the same document.
  [[nodiscard]] WS_HOST_DEVICE bool continues(Index token) const {
    return depth[token] >= dilation && token >= dilation;
  }
};

struct ConvCall : ConvInputs {
  StreamRows x;
  StreamRows y;
};

struct ConvGradientCall : ConvInputs {
  StreamRows grad_y;
  StreamRows grad_normed;
  float* grad_filter = nullptr;
  void* workspace = nullptr;
};

/// SiLU's derivative at c, whose sigmoid is s.
WS_HOST_DEVICE float silu_slope(float c, float s) { return s * fmaf(c, 1 - s, 1); }

struct ConvKernels {
  void (*forward)(const ConvCall&, const Target&);
  Index (*workspace_bytes)(const ConvInputs&, const Target&);
  void (*backward)(const ConvGradientCall&, const Target&);
};

extern const ConvKernels kConvCpu;
extern const ConvKernels kConvCuda;

}  // namespace warpsmith::engram
