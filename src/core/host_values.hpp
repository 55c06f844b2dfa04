#pragma once

// Checking values that are stored on the device, such as targets, ids and bounds.

#include <vector>

#include "core/operands.hpp"

namespace warpsmith {

/// Whether stored values are checked at the call: always on the CPU, and on a GPU under WARPSMITH_DEBUG.
bool checks_values(Device device);

/// Strided elements as the host can read them. Those on a GPU are copied, which waits for the stream.
class HostValues {
 public:
  /// `count` elements of `values`, and as many again at each of `repeats` - 1 steps of `repeat_stride`.
  HostValues(const Vector& values, Index count, Device device, void* stream, Index repeats = 1,
             Index repeat_stride = 0);
  HostValues(const HostValues&) = delete;
  HostValues& operator=(const HostValues&) = delete;

  /// With the strides of the original.
  [[nodiscard]] const Vector& vector() const { return values_; }

 private:
  Vector values_;
  std::vector<char> copy_;
};

}  // namespace warpsmith
