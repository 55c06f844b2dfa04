#pragma once

// What the backends of dequantize receive.

#include "core/target.hpp"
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
  /// Two calls, in one launch if they are alike. Either may be empty.
  void (*cast_back_both)(const CastBackCall&, const CastBackCall&, const Target&);
};

extern const CastBackKernels kCastBackCpu;
extern const CastBackKernels kCastBackCuda;

/// Whether cast_back_patches takes the call: bytes as scales, and whole packets of bfloat16 as results.
bool splits_into_patches(const CastBackCall& call);
/// On a GPU. `second` is empty, or transposes just if `first` does.
void cast_back_patches(const CastBackCall& first, const CastBackCall& second, const Target& target);

}  // namespace warpsmith::quant
