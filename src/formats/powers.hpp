#pragma once

// How head_exponentials keeps its powers of two in range, for it and for the loss that reads them.

#include <numbers>

#include "formats/fast_math.hpp"

namespace warpsmith {

/// Never fused with a subtraction that follows, so two equal products cancel exactly.
WS_HOST_DEVICE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

/// A logit as an exponent of 2, and back.
WS_HOST_DEVICE float binary_exponent(float logit) { return rounded_product(logit, std::numbers::log2e_v<float>); }
WS_HOST_DEVICE float logit_of(float exponent) { return rounded_product(exponent, std::numbers::ln2_v<float>); }

/// For powers whose highest exponent is `peak`. It is whole, so changing it later rounds nothing. Within the limit,
/// the reciprocal of a row's sum leaves room in bfloat16 for a small loss scale and small hidden states.
WS_HOST_DEVICE float shift_for(float peak) {
  constexpr float kUnshifted = 60;
  return fabsf(peak) <= kUnshifted || peak == -INFINITY ? 0.0F : ceilf(peak);
}

WS_HOST_DEVICE float shifted_power(float logit, float shift) { return fast_exp2(binary_exponent(logit) - shift); }

}  // namespace warpsmith
