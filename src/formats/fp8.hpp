#pragma once

// The 8-bit floating formats, for host and device. Rounding is to nearest, ties to even, and saturates.

#include "formats/floats.hpp"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

namespace warpsmith {

/// It has no infinity.
struct Float8E4M3 {
  static constexpr float kMax = 448.0F;
  static constexpr int kMantissaBits = 3;
  static constexpr float kLeastNormal = 0x1p-6F;

  std::uint8_t bits;
};

struct Float8E5M2 {
  static constexpr float kMax = 57344.0F;
  static constexpr int kMantissaBits = 2;
  static constexpr float kLeastNormal = 0x1p-14F;

  std::uint8_t bits;
};

/// 2^(bits - 127), or NaN for 255.
struct Float8E8M0 {
  static constexpr unsigned kNan = 255;

  std::uint8_t bits;
};

/// The NaN that rounding to E4M3 or E5M2 gives.
inline constexpr std::uint8_t kFloat8Nan = 0x7F;

#ifdef __CUDACC__
template <class T>
inline constexpr __nv_fp8_interpretation_t kInterpretationOf =
    std::is_same_v<T, Float8E4M3> ? __NV_E4M3 : __NV_E5M2;
#endif

/// The two codes in the low half of `pair`, as two float16.
template <class T>
WS_HOST_DEVICE std::uint32_t widen_pair(std::uint32_t pair) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(static_cast<std::uint16_t>(pair), kInterpretationOf<T>);
  return halves.x | (static_cast<std::uint32_t>(halves.y) << 16U);
#else
  const auto widen = [](std::uint32_t code) -> std::uint32_t {
    if constexpr (std::is_same_v<T, Float8E5M2>) return code << 8U;
    // A normal code needs only float16's bias, which is greater by 8.
    const unsigned magnitude = code & 0x7FU;
    unsigned half = magnitude == kFloat8Nan ? 0x7FFFU : (magnitude << 7U) + (8U << 10U);
    if (magnitude < 8) half = from_float<Float16>(static_cast<float>(magnitude) * 0x1p-9F).bits;
    return half | ((code & 0x80U) << 8U);
  };
  return widen(pair & 0xFFU) | (widen((pair >> 8U) & 0xFFU) << 16U);
#endif
}

/// The codes of two values, the first in the low byte.
template <class T>
WS_HOST_DEVICE std::uint32_t narrow_pair(float first, float second) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, kInterpretationOf<T>);
#else
  const auto narrow = [](float value) -> std::uint32_t {
    if (std::isnan(value)) return kFloat8Nan;
    const float magnitude = lesser(fabsf(value), T::kMax);
    const std::uint32_t binade = bits_of(greater(magnitude, T::kLeastNormal)) & kFloatInfinityBits;
    // The last place of this float is the spacing of T at `magnitude`, so the addition does the rounding.
    const std::uint32_t anchor = binade + ((23U - T::kMantissaBits) << 23U);
    const std::uint32_t steps = bits_of(magnitude + float_of(anchor)) - anchor;
    return (steps + ((binade - bits_of(T::kLeastNormal)) >> (23U - T::kMantissaBits))) |
           ((bits_of(value) >> 31U) << 7U);
  };
  return narrow(first) | (narrow(second) << 8U);
#endif
}

WS_HOST_DEVICE float to_float(Float8E4M3 value) {
  return to_float(Float16{static_cast<std::uint16_t>(widen_pair<Float8E4M3>(value.bits))});
}

template <>
WS_HOST_DEVICE Float8E4M3 from_float<Float8E4M3>(float value) {
  return {static_cast<std::uint8_t>(narrow_pair<Float8E4M3>(value, 0.0F))};
}

WS_HOST_DEVICE float to_float(Float8E8M0 value) {
  // At either end the top bit of the mantissa is what makes the subnormal 2^-127, or a NaN.
  const bool at_an_end = value.bits == 0 || value.bits == Float8E8M0::kNan;
  return float_of((static_cast<std::uint32_t>(value.bits) << 23U) | (at_an_end ? 1U << 22U : 0U));
}

}  // namespace warpsmith
