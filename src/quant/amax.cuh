#pragma once

// An amax travels as the bits of a float's magnitude. As integers those order like the floats, with NaN on top.

#include "device/packet.cuh"

namespace warpsmith::quant {

/// Of each element of T in two words, the one of greater magnitude, with any sign.
template <class T, bool KeepsNan>
__device__ __forceinline__ unsigned greater_magnitudes(unsigned a, unsigned b) {
  unsigned result = 0;
#if __CUDA_ARCH__ >= 860
#define WS_GREATER(nan, type) asm("max" nan ".xorsign.abs." type " %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b))
#else
  constexpr unsigned kMagnitudes = sizeof(T) == 4 ? 0x7FFFFFFFU : 0x7FFF7FFFU;
#define WS_GREATER(nan, type) \
  asm("max" nan "." type " %0, %1, %2;" : "=r"(result) : "r"(a & kMagnitudes), "r"(b & kMagnitudes))
#endif
  if constexpr (std::is_same_v<T, float> && KeepsNan) WS_GREATER(".NaN", "f32");
  if constexpr (std::is_same_v<T, float> && !KeepsNan) WS_GREATER("", "f32");
  if constexpr (std::is_same_v<T, BFloat16> && KeepsNan) WS_GREATER(".NaN", "bf16x2");
  if constexpr (std::is_same_v<T, BFloat16> && !KeepsNan) WS_GREATER("", "bf16x2");
  if constexpr (std::is_same_v<T, Float16> && KeepsNan) WS_GREATER(".NaN", "f16x2");
  if constexpr (std::is_same_v<T, Float16> && !KeepsNan) WS_GREATER("", "f16x2");
#undef WS_GREATER
  return result;
}

/// The amax that is element `index` of such a word.
template <class T>
__device__ __forceinline__ unsigned amax_in(unsigned word, int index) {
  if constexpr (std::is_same_v<T, float>) {
    return word & 0x7FFFFFFFU;
  } else {
    return bits_of(to_float(T{static_cast<std::uint16_t>((word >> (16 * index)) & 0x7FFFU)}));
  }
}

template <bool KeepsNan, class T, int N>
__device__ __forceinline__ unsigned amax_of(const Packet<T, N>& packet) {
  unsigned greatest = 0;
#pragma unroll
  for (int i = 0; i < 4 * packet.kChunks; ++i) greatest = greater_magnitudes<T, KeepsNan>(greatest, packet.word(i));
  return max(amax_in<T>(greatest, 0), amax_in<T>(greatest, 1));
}

template <class T, int N>
__device__ __forceinline__ unsigned amax_of(const Packet<T, N>& packet, bool keeps_nan) {
  const unsigned amax = amax_of<true>(packet);
  return keeps_nan || amax <= kFloatInfinityBits ? amax : amax_of<false>(packet);
}

}  // namespace warpsmith::quant
