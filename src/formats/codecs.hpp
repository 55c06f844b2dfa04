#pragma once

// The element formats of casts, for host and device. A codec turns a run of N values, N a multiple of 8, into the
// little-endian words that are stored, and back. Rounding is to nearest and saturates.

#include "formats/array.hpp"
#include "formats/fp8.hpp"
#include "warpsmith/quant.hpp"

// Code for a Blackwell card or family, such as sm_120f, has instructions that convert E2M1.
#if defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000
#include <cuda_fp4.h>
#define WS_CONVERTS_E2M1
#endif

namespace warpsmith {

template <class Codec, int N>
using CodeWords = Words<N * Codec::kBits / 32>;

/// `word` shifted left by 1 to 31 bits, with the top bits of `next` after it.
WS_HOST_DEVICE std::uint32_t shift_in(std::uint32_t word, std::uint32_t next, int bits) {
#ifdef __CUDA_ARCH__
  return __funnelshift_l(next, word, bits);
#else
  return (word << bits) | (next >> (32 - bits));
#endif
}

template <class T>
struct Float8Codec {
  static constexpr Element kElement = std::is_same_v<T, Float8E4M3> ? Element::kE4M3 : Element::kE5M2;
  static constexpr int kBits = 8;
  static constexpr int kUnit = 1;  ///< The fewest codes that are stored together.
  static constexpr float kMax = T::kMax;

  template <int N>
  static WS_HOST_DEVICE Words<N / 4> encode(const Floats<N>& values) {
    Words<N / 4> words;
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      words[i / 4] =
          narrow_pair<T>(values[i], values[i + 1]) | (narrow_pair<T>(values[i + 2], values[i + 3]) << 16U);
    }
    return words;
  }

  template <int N>
  static WS_HOST_DEVICE Floats<N> decode(const Words<N / 4>& words) {
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const std::uint32_t halves = widen_pair<T>(words[i / 4] >> (8 * (i % 4)));
      values[i] = to_float(Float16{static_cast<std::uint16_t>(halves)});
      values[i + 1] = to_float(Float16{static_cast<std::uint16_t>(halves >> 16U)});
    }
    return values;
  }
};

/// Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign. NaN becomes +6.
struct E2M1Codec {
  static constexpr Element kElement = Element::kE2M1;
  static constexpr int kBits = 4;
  static constexpr int kUnit = 2;
  static constexpr float kMax = 6.0F;

  template <int N>
  static WS_HOST_DEVICE Words<N / 8> encode(const Floats<N>& values) {
    Words<N / 8> words;
#pragma unroll
    for (int first = 0; first < N; first += 8) {
#ifdef WS_CONVERTS_E2M1
      words[first / 8] = 0;
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const float2 pair{values[first + i], values[first + i + 1]};
        words[first / 8] |= std::uint32_t{__nv_cvt_float2_to_fp4x2(pair, __NV_E2M1, cudaRoundNearest)} << (4 * i);
      }
#else
      // As a function of the magnitude t, the code is the least of 2t, t + 2, t / 2 + 4 and 7. Adding 2^23 rounds
      // each to an integer, ties to even. Compared as integers, NaN is the greatest.
      constexpr float kAnchor = 0x1p23F;
      std::uint32_t magnitudes = 0;
#pragma unroll
      for (int i = 7; i >= 0; --i) {
        const float t = fabsf(values[first + i]);
        const std::uint32_t low = lesser(bits_of((t * 2.0F) + kAnchor), bits_of(t + (kAnchor + 2.0F)));
        const std::uint32_t high = lesser(bits_of((t * 0.5F) + (kAnchor + 4.0F)), bits_of(kAnchor + 7.0F));
        magnitudes = (magnitudes * 16) + lesser(low, high);
      }
      words[first / 8] = with_signs<N>(magnitudes - (bits_of(kAnchor) * 0x11111111U), values, first);
#endif
    }
    return words;
  }

  /// Adds byte / 256 of the spacing to each magnitude, in FP32, and rounds toward zero. Blackwell's cvt.rs is not
  /// used: PTX leaves open which random bits each value takes, so its codes need not be these.
  template <int N>
  static WS_HOST_DEVICE Words<N / 8> encode(const Floats<N>& values, const Words<N / 4>& random_bytes) {
    Words<N / 8> words;
#pragma unroll
    for (int first = 0; first < N; first += 8) {
      words[first / 8] = with_signs<N>(dithered<N>(values, random_bytes, first), values, first);
    }
    return words;
  }

  template <int N>
  static WS_HOST_DEVICE Floats<N> decode(const Words<N / 8>& words) {
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) {
#ifdef WS_CONVERTS_E2M1
      const auto pair = static_cast<std::uint8_t>(words[i / 8] >> (8 * (i % 8 / 2)));
      const __half2_raw halves = __nv_cvt_fp4x2_to_halfraw2(pair, __NV_E2M1);
      values[i] = to_float(Float16{i % 2 == 0 ? halves.x : halves.y});
#else
      // Spread over a float's sign, lowest exponent bits and top mantissa bit, the code is its value · 2^-126.
      const auto top = static_cast<std::int32_t>(words[i / 8] << (28 - (4 * (i % 8))));
      values[i] = float_of(static_cast<std::uint32_t>(top >> 6) & 0x81C00000U) * 0x1p126F;
#endif
    }
    return values;
  }

 private:
  template <int N>
  static WS_HOST_DEVICE std::uint32_t with_signs(std::uint32_t magnitudes, const Floats<N>& values, int first) {
    std::uint32_t tops = 0;
#pragma unroll
    for (int i = 7; i >= 0; --i) {
#ifdef __CUDA_ARCH__
      tops = shift_in(tops, bits_of(values[first + i]), kBits);  // A GPU's arithmetic gives only positive NaN.
#else
      tops = shift_in(tops, std::isnan(values[first + i]) ? 0U : bits_of(values[first + i]), kBits);
#endif
    }
    return (magnitudes & 0x77777777U) | (tops & 0x88888888U);
  }

  /// Eight nibbles, whose top bits are anything.
  template <int N>
  static WS_HOST_DEVICE std::uint32_t dithered(const Floats<N>& values, const Words<N / 4>& random_bytes,
                                               int first) {
#ifdef __CUDA_ARCH__
    // The float16 of t · 2^-14 is the code with nine more bits, so the byte is added as an integer, to two at once.
    // The FP32 sum would round only when t < 0.25, up to 0.5 from as far as 2^-26 below it, hence the 2^-40.
    const auto pair = [&](int i) {
      const auto fixed = [](float value) { return __fmaf_rz(fabsf(value), 0x1p-14F, 0x1p-40F); };
      std::uint32_t halves = 0;
      asm("cvt.rz.f16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(fixed(values[i + 2])), "f"(fixed(values[i])));
      asm("min.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x0E000E00U));
      return halves + (2 * __byte_perm(random_bytes[i / 4], 0, i % 2 == 0 ? 0x4240 : 0x4341));
    };
    const std::uint32_t even = __byte_perm(pair(first), pair(first + 4), 0x7531);
    const std::uint32_t odd = __byte_perm(pair(first + 1), pair(first + 5), 0x7531);
    return ((even >> 1U) & 0x0F0F0F0FU) | ((odd << 3U) & 0xF0F0F0F0U);
#else
    std::uint32_t magnitudes = 0;
    for (int i = first + 7; i >= first; --i) {
      const float t = fminf(fabsf(values[i]), kMax);
      const float spacing = float_of(bits_of(fmaxf(t, 1.0F)) & kFloatInfinityBits) / 2;
      const float sum = t + (spacing * static_cast<float>((random_bytes[i / 4] >> (8 * (i % 4))) & 0xFFU) / 256);
      // In FP64 nothing here rounds before the truncation.
      const double code = std::fmin(std::fmin(2.0 * sum, sum + 2.0), (sum / 2.0) + 4.0);
      magnitudes = (magnitudes << 4U) | static_cast<std::uint32_t>(code);
    }
    return magnitudes;
#endif
  }
};

/// The top 12 bits of a float16. Eight codes make a 96-bit number, the first on top, stored as three words from
/// the top down. Below 2^-14 the rounding is the format's own, which is not to nearest.
struct E5M6Codec {
  static constexpr Element kElement = Element::kE5M6;
  static constexpr int kBits = 12;
  static constexpr int kUnit = 8;
  static constexpr float kMax = 65024.0F;

  template <int N>
  static WS_HOST_DEVICE Words<N * 3 / 8> encode(const Floats<N>& values) {
    Words<N * 3 / 8> words;
#pragma unroll
    for (int i = 0; i < N; i += 8) {
      const auto pair = [&](int first) {  // In the top 24 bits.
        const std::uint32_t halves = codes_as_halves(values[i + first], values[i + first + 1]);
        return (halves & 0xFFF00000U) | ((halves << 4U) & 0x000FFFFFU);
      };
      words[3 * i / 8] = shift_in(pair(0) >> 8U, pair(2), 8);
      words[(3 * i / 8) + 1] = shift_in(pair(2) >> 8U, pair(4), 16);
      words[(3 * i / 8) + 2] = shift_in(pair(4) >> 8U, pair(6), 24);
    }
    return words;
  }

  template <int N>
  static WS_HOST_DEVICE Floats<N> decode(const Words<N * 3 / 8>& words) {
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int before = (kBits * i) % 32;
      std::uint32_t top = words[kBits * i / 32] << before;
      if (before > 20) top |= words[(kBits * i / 32) + 1] >> (32 - before);
      values[i] = to_float(Float16{static_cast<std::uint16_t>((top >> 16U) & 0xFFF0U)});
    }
    return values;
  }

 private:
  /// Two float16, the first on top, whose last four bits are anything. A code that is rounded toward zero gains 1
  /// if its last bit and the float's last 17 add up to more than 2^16.
  static WS_HOST_DEVICE std::uint32_t codes_as_halves(float first, float second) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    std::uint32_t truncated = 0;
    asm("cvt.rz.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(truncated) : "f"(first), "f"(second));
    const std::uint32_t at_least_half = __byte_perm(bits_of(second), bits_of(first), 0x7632);
    std::uint32_t any_below = __byte_perm(bits_of(second), bits_of(first), 0x5410);
    asm("min.u16x2 %0, %0, %1;" : "+r"(any_below) : "r"(0x00010001U));
    std::uint32_t halves = truncated + (16 * (at_least_half & (any_below | (truncated >> 4U)) & 0x00010001U));
    asm("min.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x7BF07BF0U));
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(halves) : "r"(truncated), "r"(0U));  // Brings back a NaN.
    return halves;
#else
    const auto half = [](float value) -> std::uint32_t {
      if (std::isnan(value)) return 0x7FF0U;
      const float magnitude = fminf(fabsf(value), kMax);
      const std::uint32_t truncated = magnitude < 0x1p-14F ? static_cast<std::uint32_t>(magnitude * 0x1p20F)
                                                           : bits_of(magnitude * 0x1p-112F) >> 17U;
      const bool carry = (truncated & 1U) + (bits_of(magnitude) & 0x1FFFFU) > 0x10000U;
      return ((truncated + (carry ? 1 : 0)) << 4U) | ((bits_of(value) >> 31U) << 15U);
    };
    return (half(first) << 16U) | half(second);
#endif
  }
};

/// Returns `body(Codec{})` for the element's codec.
WS_CALLS_EITHER_SIDE
template <class Body>
WS_HOST_DEVICE auto with_codec(Element element, const Body& body) {
  if (element == Element::kE4M3) return body(Float8Codec<Float8E4M3>{});
  if (element == Element::kE2M1) return body(E2M1Codec{});
  if (element == Element::kE5M2) return body(Float8Codec<Float8E5M2>{});
  return body(E5M6Codec{});
}

}  // namespace warpsmith
