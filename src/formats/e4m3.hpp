#pragma once

// FP8 E4M3, for host and device. It has no infinity: rounding is to nearest, ties to even, and saturates at ±448.

#include "formats/floats.hpp"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

namespace warpsmith {

struct Float8E4M3 {
  static constexpr float kMax = 448.0F;

  std::uint8_t bits;
};

WS_HOST_DEVICE float to_float(Float8E4M3 value) {
  // With its exponent field one bit wider, the code is that of a float16 which is 2^8 times smaller.
  const unsigned magnitude = value.bits & 0x7FU;
  const unsigned half = ((value.bits & 0x80U) << 8U) | (magnitude == 0x7FU ? 0x7FFFU : magnitude << 7U);
  return to_float(Float16{static_cast<std::uint16_t>(half)}) * 256.0F;
}

template <>
WS_HOST_DEVICE Float8E4M3 from_float<Float8E4M3>(float value) {
#ifdef __CUDA_ARCH__
  return {__nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3)};
#else
  if (std::isnan(value)) return {0x7F};
  const float magnitude = std::fmin(std::fabs(value), Float8E4M3::kMax);
  // The last place of this float is the spacing of E4M3 at `magnitude`, so the addition does the rounding.
  const int exponent = std::ilogb(std::fmax(magnitude, 0x1p-6F));
  const float anchor = std::ldexp(1.0F, exponent + 20);
  const std::uint32_t steps =
      std::bit_cast<std::uint32_t>(magnitude + anchor) - std::bit_cast<std::uint32_t>(anchor);
  return {static_cast<std::uint8_t>((steps + (8 * (exponent + 6))) | (std::signbit(value) ? 0x80U : 0U))};
#endif
}

}  // namespace warpsmith
