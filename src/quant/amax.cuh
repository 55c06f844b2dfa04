#pragma once

// An amax travels as the bits of a float's magnitude. As integers those order like the floats, with NaN on top.

#include "formats/array.hpp"
#include "formats/floats.hpp"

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

/// Of all the elements in `word_at(0)` to `word_at(Count - 1)`.
template <class T, bool KeepsNan, int Count, class WordAt>
__device__ __forceinline__ unsigned amax_of_words(const WordAt& word_at) {
  unsigned greatest = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) greatest = greater_magnitudes<T, KeepsNan>(greatest, word_at(i));
  return max(amax_in<T>(greatest, 0), amax_in<T>(greatest, 1));
}

template <int N>
__device__ __forceinline__ unsigned amax_of(const Floats<N>& values, bool keeps_nan) {
  const auto word_at = [&](int i) { return bits_of(values[i]); };
  const unsigned amax = amax_of_words<float, true, N>(word_at);
  return keeps_nan || amax <= kFloatInfinityBits ? amax : amax_of_words<float, false, N>(word_at);
}

}  // namespace warpsmith::quant
