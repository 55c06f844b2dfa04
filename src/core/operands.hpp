#pragma once

// Checked tensors, reduced to the plain data that CPU loops and kernels index. A null `data` means absent.

#include "core/base.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

/// A strided run of elements.
struct Vector {
  void* data = nullptr;
  Index stride = 0;
  DType dtype = DType::kFloat32;

  WS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class T>
  [[nodiscard]] WS_HOST_DEVICE T& at(Index index) const {
    return static_cast<T*>(data)[index * stride];
  }
};

/// A tensor seen as [rows, width]. The rows may come in equal runs with a gap between runs.
struct Rows {
  void* data = nullptr;
  Index count = 0;
  Index width = 0;
  Index row_stride = 0;
  Index column_stride = 1;
  Index run_length = 0;  ///< Rows in each run, or 0 when there is one run.
  Index run_stride = 0;
  DType dtype = DType::kFloat32;

  WS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] WS_HOST_DEVICE Index offset(Index row) const {
    if (run_length == 0) return row * row_stride;
    const Index run = row / run_length;
    return (run * run_stride) + ((row - (run * run_length)) * row_stride);
  }

  [[nodiscard]] Vector row(Index index) const {
    return {static_cast<char*>(data) + (offset(index) * size_of(dtype)), column_stride, dtype};
  }

  [[nodiscard]] bool dense() const {
    return column_stride == 1 && run_length == 0 && (row_stride == width || count <= 1);
  }
};

}  // namespace warpsmith
