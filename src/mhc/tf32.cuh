#pragma once

// Products on the tensor cores, in TF32. It holds every bf16 and fp16 value exactly, and an FP32 value nearly so as
// a high and a low part.

#include "device/packet.cuh"
#include "formats/floats.hpp"

namespace warpsmith::mhc {

/// Rounded to nearest. The tensor cores would truncate.
__device__ __forceinline__ float high_part(float value) {
  return float_of((bits_of(value) + 0x1000U) & 0xFFFFE000U);
}

template <std::size_t Count>
__device__ __forceinline__ array<float, Count> high_parts(array<float, Count> values) {
#pragma unroll
  for (float& value : values) value = high_part(value);
  return values;
}

template <std::size_t Count>
__device__ __forceinline__ array<float, Count> low_parts(array<float, Count> values) {
#pragma unroll
  for (float& value : values) value -= high_part(value);
  return values;
}

/// sums[16, 8] += a[16, 8] · b[8, 8]. With g = lane / 4 and c = lane % 4, a thread has:
/// - of a, (g, c), (g + 8, c), (g, c + 4) and (g + 8, c + 4);
/// - of b, (c, g) and (c + 4, g);
/// - of sums, (g, 2c), (g, 2c + 1), (g + 8, 2c) and (g + 8, 2c + 1).
/// The additions truncate, so a long sum must be made of short ones.
__device__ __forceinline__ void multiply(Floats<4>& sums, const Floats<4>& a, const Floats<2>& b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(bits_of(a[0])), "r"(bits_of(a[1])), "r"(bits_of(a[2])), "r"(bits_of(a[3])), "r"(bits_of(b[0])),
        "r"(bits_of(b[1])));
}

/// The whole product is the sum of these two. Those of the low parts go first, while the sums are still small.
__device__ __forceinline__ void multiply_low(Floats<4>& sums, const Floats<4>& a, const Floats<2>& b,
                                             bool a_is_fp32) {
  if (a_is_fp32) multiply(sums, low_parts(a), high_parts(b));
  multiply(sums, a_is_fp32 ? high_parts(a) : a, low_parts(b));
}

__device__ __forceinline__ void multiply_high(Floats<4>& sums, const Floats<4>& a, const Floats<2>& b,
                                              bool a_is_fp32) {
  multiply(sums, a_is_fp32 ? high_parts(a) : a, high_parts(b));
}

/// The whole product, added with rounding to nearest.
__device__ __forceinline__ void add_product(Floats<4>& totals, const Floats<4>& a, const Floats<2>& b,
                                            bool a_is_fp32) {
  Floats<4> sums{};
  multiply_low(sums, a, b, a_is_fp32);
  multiply_high(sums, a, b, a_is_fp32);
  add_to(totals, sums);
}

}  // namespace warpsmith::mhc
