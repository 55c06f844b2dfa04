#pragma once

// Functions that are as exact as results of type T need: the library's for FP32, and quick ones for 16 bits.

#include "formats/fast_math.hpp"
#include "formats/floats.hpp"

namespace warpsmith {

template <class T>
WS_HOST_DEVICE float exp_for(float x) {
  return std::is_same_v<T, float> ? expf(x) : fast_exp(x);
}

/// `x` must not be subnormal.
template <class T>
WS_HOST_DEVICE float log_for(float x) {
#ifdef __CUDA_ARCH__
  if constexpr (!std::is_same_v<T, float>) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x * std::numbers::ln2_v<float>;
  }
#endif
  return logf(x);
}

/// `x` must be at least 1.
template <class T>
WS_HOST_DEVICE float reciprocal_for(float x) {
  return std::is_same_v<T, float> ? 1.0F / x : rough_reciprocal(x);
}

}  // namespace warpsmith
