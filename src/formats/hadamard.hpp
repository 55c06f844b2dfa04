#pragma once

// The orthogonal Hadamard transform of 16 values, with input i negated where bit i of `signs` is set. The order of
// the sums is fixed, so host and device agree in every bit.

#include "formats/array.hpp"
#include "formats/floats.hpp"

namespace warpsmith {

inline constexpr int kHadamardSize = 16;

/// What each input is multiplied by. As an argument of a kernel, these take no registers.
struct HadamardWeights {
  float of[kHadamardSize];  // NOLINT(modernize-avoid-c-arrays): it passes from host code to kernels.

  static WS_HOST_DEVICE HadamardWeights with_signs(unsigned signs) {
    HadamardWeights weights{};
#pragma unroll
    for (int i = 0; i < kHadamardSize; ++i) weights.of[i] = ((signs >> i) & 1U) != 0 ? -0.25F : 0.25F;
    return weights;
  }
};

WS_HOST_DEVICE Floats<kHadamardSize> hadamard(Floats<kHadamardSize> values, const HadamardWeights& weights) {
#pragma unroll
  for (int i = 0; i < kHadamardSize; i += 2) {
    // Every sum starts with this term for i = 0. Since it is never -0, no result is.
    const float first = fmaf(values[i], weights.of[i], 0.0F);
    values[i] = fmaf(values[i + 1], weights.of[i + 1], first);
    values[i + 1] = fmaf(-values[i + 1], weights.of[i + 1], first);
  }
#pragma unroll
  for (int distance = 2; distance < kHadamardSize; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kHadamardSize; ++i) {
      if ((i & distance) != 0) continue;
      const float first = values[i];
      values[i] = first + values[i + distance];
      values[i + distance] = first - values[i + distance];
    }
  }
  return values;
}

WS_HOST_DEVICE Floats<kHadamardSize> inverse_hadamard(Floats<kHadamardSize> values,
                                                      const HadamardWeights& weights) {
  values = hadamard(values, HadamardWeights::with_signs(0));
#pragma unroll
  for (int i = 0; i < kHadamardSize; ++i) values[i] = weights.of[i] < 0 ? -values[i] : values[i];
  return values;
}

}  // namespace warpsmith
