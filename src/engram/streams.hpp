#pragma once

// The operands that the Engram ops share.

#include "formats/matrix.hpp"

namespace warpsmith::engram {

/// A floating or int32 operand [tokens, streams, width] with any strides. A null `data` means absent or empty.
struct Streams {
  void* data = nullptr;
  Index token_stride = 0;
  Index stream_stride = 0;
  Index column_stride = 1;
  DType dtype = DType::kFloat32;

  WS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] WS_HOST_DEVICE Index offset(Index token, Index stream) const {
    return (token * token_stride) + (stream * stream_stride);
  }

  [[nodiscard]] WS_HOST_DEVICE Vector row(Index token, Index stream = 0) const {
    const int bytes = dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : 4;
    return {static_cast<char*>(data) + (offset(token, stream) * bytes), column_stride, dtype};
  }
};

/// A checked tensor of rank 3, or one of rank 2 as [tokens, width], the same for every stream.
inline Streams as_streams(const OptionalTensor& tensor) {
  if (!tensor) return {};
  const auto stride = [&](int axis, Index if_single) {
    return tensor->size(axis) > 1 ? tensor->stride(axis) : if_single;
  };
  return {tensor->data(), stride(0, 0), tensor->rank() == 3 ? stride(1, 0) : 0, stride(-1, 1), tensor->dtype()};
}

struct Extent {
  Index tokens = 0;
  Index streams = 0;
  Index width = 0;

  /// Elements of one token, and of a weight.
  [[nodiscard]] WS_HOST_DEVICE Index channels() const { return streams * width; }
};

/// Of a floating argument of rank 3.
inline Extent checked_extent(const Arguments& check, std::string_view name, const TensorView& tensor) {
  check(name, tensor).floating().rank(3, 3);
  check.require(tensor.size(1) > 0 && tensor.size(2) > 0, name, " has shape ", format_shape(tensor.shape()),
                ", expected at least one stream and one column");
  return {tensor.size(0), tensor.size(1), tensor.size(2)};
}

/// The argument's memory, which must be contiguous.
template <class T>
T* contiguous(const Argument& argument) {
  const Rows rows = argument.rows();
  if (rows.count * rows.width > 0 && !rows.dense()) {
    argument.reject(ErrorKind::kValue, "has gaps or permuted axes, expected a contiguous tensor");
  }
  return static_cast<T*>(rows.data);
}

/// What the gate keeps of one token's stream.
struct GateStatistics {
  float dot;
  float gate;
  float rx;
  float rk;
};

inline GateStatistics* checked_statistics(const Arguments& check, const OptionalTensor& statistics,
                                          const Extent& extent) {
  return contiguous<GateStatistics>(
      check("statistics", statistics).dtype(DType::kFloat32).shape({extent.tokens, extent.streams, 4}));
}

inline float* checked_inverse_rms(const Arguments& check, const OptionalTensor& inverse_rms, const Extent& extent) {
  return contiguous<float>(
      check("inverse_rms", inverse_rms).dtype(DType::kFloat32).shape({extent.tokens, extent.streams}));
}

}  // namespace warpsmith::engram
