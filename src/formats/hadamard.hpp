#pragma once

// The orthogonal Hadamard transform of 16 values, with input i negated where bit i of `signs` is set. The order of
// the sums is fixed, so host and device agree in every bit.

#include "formats/array.hpp"
#include "formats/floats.hpp"

namespace warpsmith {

inline constexpr int kHadamardSize = 16;

WS_HOST_DEVICE Floats<kHadamardSize> hadamard(Floats<kHadamardSize> values, unsigned signs) {
  const auto weight = [&](int i) { return ((signs >> i) & 1U) != 0 ? -0.25F : 0.25F; };
#pragma unroll
  for (int i = 0; i < kHadamardSize; i += 2) {
    // Every sum starts with this term for i = 0. Since it is never -0, no result is.
    const float first = fmaf(values[i], weight(i), 0.0F);
    values[i] = fmaf(values[i + 1], weight(i + 1), first);
    values[i + 1] = fmaf(-values[i + 1], weight(i + 1), first);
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

WS_HOST_DEVICE Floats<kHadamardSize> inverse_hadamard(Floats<kHadamardSize> values, unsigned signs) {
  values = hadamard(values, 0);
#pragma unroll
  for (int i = 0; i < kHadamardSize; ++i) values[i] = ((signs >> i) & 1U) != 0 ? -values[i] : values[i];
  return values;
}

}  // namespace warpsmith
