#pragma once

// What the backends of dequantize receive.

#include "core/registry.hpp"
#include "formats/matrix.hpp"
#include "quant/decode_run.hpp"

namespace warpsmith::quant {

struct CastBackCall {
  Encoded x;
  Matrix y;  ///< [lines, steps].
};

struct CastBackKernels {
  void (*cast_back)(const CastBackCall&, const Target&);
};

extern const CastBackKernels kCastBackCpu;
extern const CastBackKernels kCastBackCuda;

}  // namespace warpsmith::quant
