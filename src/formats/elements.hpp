#pragma once

// Single elements of operands whose dtype is known only at run time.

#include "core/operands.hpp"
#include "formats/floats.hpp"

namespace warpsmith {

WS_HOST_DEVICE float load_float(const Vector& vector, Index index) {
  if (vector.dtype == DType::kFloat32) return vector.at<float>(index);
  const std::uint16_t bits = vector.at<std::uint16_t>(index);
  return vector.dtype == DType::kBFloat16 ? to_float(BFloat16{bits}) : to_float(Float16{bits});
}

/// The element, or `absent` if there is no such operand.
WS_HOST_DEVICE float load_float_or(const Vector& vector, Index index, float absent) {
  return vector ? load_float(vector, index) : absent;
}

WS_HOST_DEVICE void store_float(const Vector& vector, Index index, float value) {
  if (vector.dtype == DType::kFloat32) {
    vector.at<float>(index) = value;
  } else {
    vector.at<std::uint16_t>(index) =
        vector.dtype == DType::kBFloat16 ? from_float<BFloat16>(value).bits : from_float<Float16>(value).bits;
  }
}

WS_HOST_DEVICE float round_to(DType dtype, float value) {
  if (dtype == DType::kFloat32) return value;
  return dtype == DType::kBFloat16 ? round_to<BFloat16>(value) : round_to<Float16>(value);
}

WS_HOST_DEVICE Index load_integer(const Vector& vector, Index index) {
  return vector.dtype == DType::kInt32 ? vector.at<std::int32_t>(index) : vector.at<std::int64_t>(index);
}

/// Calls `body(T{})` with the unsigned integer of 1, 2, 4 or 8 bytes.
template <class Body>
void with_bits_type(Index bytes, const Body& body) {
  if (bytes == 1) {
    body(std::uint8_t{});
  } else if (bytes == 2) {
    body(std::uint16_t{});
  } else if (bytes == 4) {
    body(std::uint32_t{});
  } else {
    body(std::uint64_t{});
  }
}

}  // namespace warpsmith
