#pragma once

#include "core/checks.hpp"
#include "formats/elements.hpp"

namespace warpsmith {

/// A floating or int32 operand seen as [rows, streams, columns], with stride 0 for an axis that it lacks. A null
/// `data` means absent or empty.
struct StreamRows {
  void* data = nullptr;
  Index row_stride = 0;
  Index stream_stride = 0;
  Index column_stride = 1;
  DType dtype = DType::kFloat32;

  WS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] WS_HOST_DEVICE Index offset(Index row, Index stream, Index column = 0) const {
    return (row * row_stride) + (stream * stream_stride) + (column * column_stride);
  }
  [[nodiscard]] WS_HOST_DEVICE Vector row(Index index, Index stream = 0) const {
    const int bytes = dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : 4;
    return {static_cast<char*>(data) + (offset(index, stream) * bytes), column_stride, dtype};
  }
  [[nodiscard]] WS_HOST_DEVICE float get(Index row, Index stream, Index column) const {
    return load_float({data, 1, dtype}, offset(row, stream, column));
  }
  [[nodiscard]] WS_HOST_DEVICE float get_or(Index row, Index stream, Index column, float absent) const {
    return data == nullptr ? absent : get(row, stream, column);
  }
  /// Whether every stream is contiguous and starts on a multiple of `bytes`.
  [[nodiscard]] bool starts_on(Index bytes) const {
    const Index steps = (row_stride | stream_stride) * size_of(dtype);
    return column_stride == 1 && (reinterpret_cast<std::intptr_t>(data) | steps) % bytes == 0;
  }
  WS_HOST_DEVICE void set(Index row, Index stream, Index column, float value) const {
    store_float({data, 1, dtype}, offset(row, stream, column), value);
  }
};

/// A checked tensor of rank 3, [rows, columns] or [columns].
inline StreamRows as_streams(const OptionalTensor& tensor) {
  if (!tensor) return {};
  return {tensor->data(), tensor->rank() > 1 ? used_stride(*tensor, 0) : 0,
          tensor->rank() > 2 ? used_stride(*tensor, 1) : 0, used_stride(*tensor, -1, 1), tensor->dtype()};
}

}  // namespace warpsmith
