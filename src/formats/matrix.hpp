#pragma once

#include "core/checks.hpp"
#include "core/operands.hpp"
#include "formats/elements.hpp"

namespace warpsmith {

/// An operand of rank 2 with any strides, indexed an element at a time. A null `data` means absent or empty.
struct Matrix {
  void* data = nullptr;
  Index rows = 0;
  Index columns = 0;
  Index row_stride = 0;
  Index column_stride = 1;
  DType dtype = DType::kFloat32;

  WS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] WS_HOST_DEVICE Index size() const { return rows * columns; }

  template <class T>
  [[nodiscard]] WS_HOST_DEVICE T& at(Index row, Index column) const {
    return static_cast<T*>(data)[offset(row, column)];
  }

  // For a dtype that is known only at run time.
  [[nodiscard]] WS_HOST_DEVICE float number(Index row, Index column) const {
    return load_float({data, 1, dtype}, offset(row, column));
  }
  WS_HOST_DEVICE void set_number(Index row, Index column, float value) const {
    store_float({data, 1, dtype}, offset(row, column), value);
  }
  [[nodiscard]] WS_HOST_DEVICE Index integer(Index row, Index column) const {
    return load_integer({data, 1, dtype}, offset(row, column));
  }
  WS_HOST_DEVICE void set_integer(Index row, Index column, Index value) const {
    if (dtype == DType::kInt32) {
      at<std::int32_t>(row, column) = static_cast<std::int32_t>(value);
    } else {
      at<std::int64_t>(row, column) = value;
    }
  }

  [[nodiscard]] WS_HOST_DEVICE Index offset(Index row, Index column) const {
    return (row * row_stride) + (column * column_stride);
  }

  [[nodiscard]] Matrix transposed() const { return {data, columns, rows, column_stride, row_stride, dtype}; }

  /// Whether every row is a whole number of contiguous, aligned runs of `bytes`.
  [[nodiscard]] bool splits_into(Index bytes) const {
    const Index element = size_of(dtype);
    return column_stride == 1 && reinterpret_cast<std::uintptr_t>(data) % bytes == 0 &&
           columns * element % bytes == 0 && row_stride * element % bytes == 0;
  }
};

/// The argument, which must have rank 2.
inline Matrix as_matrix(Argument argument) {
  const Rows rows = argument.rank(2, 2).rows();
  return {rows.data, rows.count, rows.width, rows.row_stride, rows.column_stride, rows.dtype};
}

/// The argument, which must be a table of int64 or int32.
inline Matrix as_ids(Argument argument) { return as_matrix(argument.dtype({DType::kInt64, DType::kInt32})); }

}  // namespace warpsmith
