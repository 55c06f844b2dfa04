#pragma once

// The operands that the Engram ops share.

#include "formats/matrix.hpp"
#include "formats/stream_rows.hpp"

namespace warpsmith::engram {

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

/// What the gate keeps of one token's stream.
struct GateStatistics {
  float dot;
  float gate;
  float rx;
  float rk;
};

inline GateStatistics* checked_statistics(const Arguments& check, const OptionalTensor& statistics,
                                          const Extent& extent) {
  return check("statistics", statistics)
      .dtype(DType::kFloat32)
      .shape({extent.tokens, extent.streams, 4})
      .contiguous<GateStatistics>();
}

inline float* checked_inverse_rms(const Arguments& check, const OptionalTensor& inverse_rms, const Extent& extent) {
  return check("inverse_rms", inverse_rms)
      .dtype(DType::kFloat32)
      .shape({extent.tokens, extent.streams})
      .contiguous<float>();
}

}  // namespace warpsmith::engram
