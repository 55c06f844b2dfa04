#pragma once

// What the backends of transpose receive.

#include "core/target.hpp"
#include "formats/matrix.hpp"
#include "warpsmith/transpose.hpp"

namespace warpsmith {

/// Evenly spaced matrices.
struct MatrixBatch {
  Matrix first;
  Index batch_stride = 0;

  template <class T>
  [[nodiscard]] WS_HOST_DEVICE T& at(Index batch, Index row, Index column) const {
    return static_cast<T*>(first.data)[(batch * batch_stride) + first.offset(row, column)];
  }

  [[nodiscard]] bool splits_into(Index bytes) const {
    return first.splits_into(bytes) && batch_stride * size_of(first.dtype) % bytes == 0;
  }
};

struct TransposeCall {
  Index batches = 0;
  MatrixBatch x;
  MatrixBatch y;
};

struct TransposeKernels {
  void (*forward)(const TransposeCall&, const Target&);
};

extern const TransposeKernels kTransposeCpu;
extern const TransposeKernels kTransposeCuda;

}  // namespace warpsmith
