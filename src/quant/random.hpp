#pragma once

// The two parts of stochastic rounding as ops of their own. Each call is a pass that any backend runs as it is.

#include "core/target.hpp"
#include "formats/codecs.hpp"
#include "formats/matrix.hpp"
#include "formats/philox.hpp"

namespace warpsmith::quant {

struct PhiloxCall {
  Matrix state;
  Matrix words;

  [[nodiscard]] Index count() const { return words.size() / 4; }

  WS_HOST_DEVICE void operator()(Index index) const {
    const Index row = 4 * index / words.columns;
    const Index column = 4 * index % words.columns;
    const auto start = state.at<std::uint64_t>(row, 2);
    const std::uint64_t offset = start + (column / 4);
    const std::uint64_t subsequence = state.at<std::uint64_t>(row, 1) + (offset < start ? 1 : 0);
    const Words<4> drawn = philox_draw(state.at<std::uint64_t>(row, 0), subsequence, offset);
#pragma unroll
    for (int i = 0; i < 4; ++i) words.at<std::uint32_t>(row, column + i) = drawn[i];
  }
};

struct RoundingCall {
  static constexpr int kEach = 8;

  Index size;
  Vector x;
  Vector random;
  Vector codes;

  [[nodiscard]] Index count() const { return ceil_div(size, kEach); }

  WS_HOST_DEVICE void operator()(Index index) const {
    const Index first = index * kEach;
    Floats<kEach> values{};
    Words<kEach / 4> bytes{};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (first + i >= size) continue;
      const float value = x.at<float>(first + i);
      values[i] = std::isnan(value) ? E2M1Codec::kMax : value;
      bytes[i / 4] |= std::uint32_t{random.at<std::uint8_t>(first + i)} << (8 * (i % 4));
    }
    const std::uint32_t nibbles = E2M1Codec::encode<kEach>(values, bytes)[0];
    for (int i = 0; i < kEach && first + i < size; ++i)
      codes.at<std::uint8_t>(first + i) = (nibbles >> (4 * i)) & 0xFU;
  }
};

struct RandomKernels {
  void (*philox)(const PhiloxCall&, const Target&);
  void (*round)(const RoundingCall&, const Target&);
};

extern const RandomKernels kRandomCuda;

}  // namespace warpsmith::quant
