#pragma once

// What the backends of dequantize receive.

#include "core/registry.hpp"
#include "formats/matrix.hpp"
#include "quant/decode_run.hpp"

namespace warpsmith::quant {

struct CastBackCall {
  Encoded x;
  Matrix y;  ///< [lines, steps], contiguous along either.

  [[nodiscard]] WS_HOST_DEVICE bool transposes() const { return y.column_stride != 1; }
};

struct CastBackKernels {
  void (*cast_back)(const CastBackCall&, const Target&);
};

extern const CastBackKernels kCastBackCpu;
extern const CastBackKernels kCastBackCuda;

}  // namespace warpsmith::quant
