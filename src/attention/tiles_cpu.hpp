#pragma once

// FP32 tiles for the CPU's attention. A tile's tokens lie side by side, so every loop runs over them in vectors.

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <vector>

#include "attention/attention.hpp"

/// The compiler keeps a version of the function for each width of vector, with all that it calls inlined.
#if defined(__x86_64__) && !defined(__clang__)
#define WS_VECTORIZED [[gnu::target_clones("avx512f", "avx2", "default"), gnu::flatten]]
#else
#define WS_VECTORIZED
#endif

namespace warpsmith::attention {

/// A value for each token of a tile.
using Line = std::array<float, kTile>;
using Square = std::array<Line, kTile>;

/// The heads of a tile's tokens, with a line for each column. Zeros follow the last token.
struct HeadTile {
  std::vector<Line> lines;
  int tokens = 0;

  HeadTile() = default;
  HeadTile(int width, int count) : lines(width), tokens(count) {}

  HeadTile(const HeadTensor& from, Index batch, Index head, int first, int width, int count)
      : HeadTile(width, count) {
    for_each(from, batch, head, first, []<class T>(float& own, T& other) { own = to_float(other); });
  }

  void store(const HeadTensor& to, Index batch, Index head, int first) {
    for_each(to, batch, head, first, []<class T>(float& own, T& other) { other = from_float<T>(own); });
  }

  void multiply(const Line& factors) {
    for (Line& line : lines) {
      for (int token = 0; token < kTile; ++token) line[token] *= factors[token];
    }
  }

 private:
  template <class Body>
  void for_each(const HeadTensor& x, Index batch, Index head, int first, const Body& body) {
    with_float_type(x.dtype, [&]<class T>(T) {
      for (int token = 0; token < tokens; ++token) {
        const Vector values = x.head(batch, head, first + token);
        for (std::size_t i = 0; i < lines.size(); ++i) body(lines[i][token], values.at<T>(static_cast<Index>(i)));
      }
    });
  }
};

/// The product of each of `right`'s tokens with the vector whose element i is `left(i, token)`.
template <typename Left>
Line dots_with(const HeadTile& right, Left left) {
  constexpr std::size_t kRun = 8;  // Summed by itself, which keeps the error of a large logit down.
  Line total{};
  for (std::size_t first = 0; first < right.lines.size(); first += kRun) {
    Line sums{};
    for (std::size_t i = first; i < std::min(first + kRun, right.lines.size()); ++i) {
      for (int j = 0; j < kTile; ++j) sums[j] += left(i, j) * right.lines[i][j];
    }
    for (int j = 0; j < kTile; ++j) total[j] += sums[j];
  }
  return total;
}

/// `dots[i][j]` is the product of `left`'s token i and `right`'s token j.
inline void write_dots(Square& dots, const HeadTile& left, const HeadTile& right) {
  for (int token = 0; token < left.tokens; ++token) {
    dots[token] = dots_with(right, [&](std::size_t i, int /*j*/) { return left.lines[i][token]; });
  }
}

/// Adds `weights[i][j]` times `values`' token i to `total`'s token j. With `IsMasked`, a weight of 0 adds nothing,
/// whatever the value.
template <bool IsMasked>
void add_weighted(HeadTile& total, const Square& weights, const HeadTile& values) {
  for (std::size_t i = 0; i < total.lines.size(); ++i) {
    Line sums{};
    for (int token = 0; token < values.tokens; ++token) {
      const float value = values.lines[i][token];
      for (int j = 0; j < kTile; ++j)
        sums[j] += weights[token][j] * (IsMasked && weights[token][j] == 0 ? 0 : value);
    }
    for (int j = 0; j < kTile; ++j) total.lines[i][j] += sums[j];
  }
}

/// Of the first `rows` lines. The rest count as zeros.
inline Square transposed(const Square& square, int rows) {
  Square result{};
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < kTile; ++j) result[j][i] = square[i][j];
  }
  return result;
}

/// e^x within 2 ulp for x up to 88, and 0 below -87. Unlike std::exp, a loop of it can be vectorized.
inline float vector_exp(float x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the lowest bits.
  const float shifted = (x * std::numbers::log2e_v<float>)+kRounder;
  const float whole = shifted - kRounder;
  constexpr float kHigh = 45426.0F / 65536;  // The first bits of ln 2, so that its product with `whole` is exact.
  constexpr auto kLow = static_cast<float>(std::numbers::ln2 - kHigh);
  const float rest = x - (whole * kHigh) - (whole * kLow);
  float series = 1.0F / 5040;
#pragma GCC unroll 7
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = (series * rest) + term;
  const auto power = std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127) << 23U);
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(series * power) & (x < -87 ? 0U : ~0U));
}

}  // namespace warpsmith::attention
