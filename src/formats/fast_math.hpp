#pragma once

#include <cmath>
#include <numbers>

#include "core/base.hpp"

namespace warpsmith {

/// 2^x. On a GPU it is within 2 ulp, and results below 2^-126 are 0.
WS_HOST_DEVICE float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return std::exp2(x);
#endif
}

/// e^x. On a GPU it is two instructions, with a relative error of about (2 + |x|) · 2^-23, and results
/// below 2^-126 are 0.
WS_HOST_DEVICE float fast_exp(float x) {
#ifdef __CUDA_ARCH__
  return fast_exp2(x * std::numbers::log2e_v<float>);
#else
  return std::exp(x);
#endif
}

/// 1 / sqrt(x), within 2 ulp on a GPU, as in PyTorch's kernels.
WS_HOST_DEVICE float reciprocal_sqrt(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1.0F / std::sqrt(x);
#endif
}

/// Within 1 ulp on a GPU, where the exact root takes a slow path for zeros.
WS_HOST_DEVICE float fast_sqrt(float x) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::sqrt(x);
#endif
}

/// 1 / x, within 2 ulp on a GPU, where it is 0 beyond 2^126.
WS_HOST_DEVICE float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0F, x);
#else
  return 1.0F / x;
#endif
}

/// The lesser of `x` and `limit`, or NaN if `x` is.
WS_HOST_DEVICE float min_keeping_nan(float x, float limit) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return x > limit ? limit : x;
#endif
}

/// `x` with a magnitude of at most `limit`, which is not negative, or NaN if `x` is.
WS_HOST_DEVICE float clamp_keeping_nan(float x, float limit) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return copysignf(min_keeping_nan(fabsf(x), limit), x);
#endif
}

/// 1 / x for x of at least 1, within 1 ulp on a GPU, where it needs none of fast_reciprocal's scaling.
WS_HOST_DEVICE float rough_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float result = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return 1.0F / x;
#endif
}

/// 1 / (1 + e^-x), with the error of fast_exp.
WS_HOST_DEVICE float fast_sigmoid(float x) { return rough_reciprocal(1.0F + fast_exp(-x)); }

}  // namespace warpsmith
