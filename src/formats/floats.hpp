#pragma once

// The 16-bit floating formats, for host and device. Rounding is to nearest, ties to even.

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/base.hpp"
#include "warpsmith/tensor.hpp"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace warpsmith {

struct BFloat16 {
  std::uint16_t bits;
};

struct Float16 {
  std::uint16_t bits;
};

/// Also the mask of the exponent.
inline constexpr std::uint32_t kFloatInfinityBits = 0x7F800000U;

WS_HOST_DEVICE std::uint32_t bits_of(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return std::bit_cast<std::uint32_t>(value);
#endif
}

WS_HOST_DEVICE float float_of(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return std::bit_cast<float>(bits);
#endif
}

WS_HOST_DEVICE float to_float(float value) { return value; }

WS_HOST_DEVICE float to_float(BFloat16 value) { return float_of(static_cast<std::uint32_t>(value.bits) << 16U); }

WS_HOST_DEVICE float to_float(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const std::uint32_t magnitude = value.bits & 0x7FFFU;
  float result = 0;
  if (magnitude < 0x0400U) {
    result = static_cast<float>(magnitude) * 0x1p-24F;
  } else {
    const std::uint32_t rebias = magnitude >= 0x7C00U ? 255 - 31 : 127 - 15;
    result = std::bit_cast<float>((magnitude << 13U) + (rebias << 23U));
  }
  return (value.bits & 0x8000U) != 0 ? -result : result;
#endif
}

template <class T>
WS_HOST_DEVICE T from_float(float value);

template <>
WS_HOST_DEVICE float from_float<float>(float value) {
  return value;
}

template <>
WS_HOST_DEVICE BFloat16 from_float<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  // The two-element conversion runs on a faster pipe than the single one.
  return {__bfloat16_as_ushort(__floats2bfloat162_rn(0.0F, value).y)};
#else
  if (std::isnan(value)) return {0x7FFF};
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return {static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U)};
#endif
}

template <>
WS_HOST_DEVICE Float16 from_float<Float16>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__floats2half2_rn(value, 0.0F).x)};
#else
  if (std::isnan(value)) return {0x7FFF};
  const float magnitude = std::fabs(value);
  std::uint32_t code = 0x7C00;
  if (magnitude < 0x1p-14F) {
    // A float of 0.5 has the subnormals' spacing, so the addition does the rounding.
    code = std::bit_cast<std::uint32_t>(magnitude + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
  } else if (magnitude < 65520.0F) {
    const std::uint32_t bits = std::bit_cast<std::uint32_t>(magnitude) - ((127U - 15U) << 23U);
    code = (bits + 0xFFFU + ((bits >> 13U) & 1U)) >> 13U;
  }
  return {static_cast<std::uint16_t>(code | (std::signbit(value) ? 0x8000U : 0U))};
#endif
}

/// `value` as T would hold it.
template <class T>
WS_HOST_DEVICE float round_to(float value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, BFloat16>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(0.0F, value);  // These 32 bits are the float.
    return __uint_as_float(*reinterpret_cast<const unsigned*>(&pair));
  }
#endif
  return to_float(from_float<T>(value));
}

/// Calls `body(T{})` with the element type of a floating dtype.
WS_CALLS_EITHER_SIDE
template <class Body>
WS_HOST_DEVICE void with_float_type(DType dtype, const Body& body) {
  if (dtype == DType::kBFloat16) {
    body(BFloat16{});
  } else if (dtype == DType::kFloat16) {
    body(Float16{});
  } else {
    body(float{});
  }
}

/// Calls `body(T{}, Wide{})`, where `wide` is `dtype` or float32.
template <class Body>
void with_float_types(DType dtype, DType wide, const Body& body) {
  with_float_type(dtype, [&](auto narrow) {
    if (wide == dtype) {
      body(narrow, narrow);
    } else {
      body(narrow, float{});
    }
  });
}

}  // namespace warpsmith
