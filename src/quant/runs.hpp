#pragma once

// Reads and writes a run of N codes that starts at a multiple of N along a line, for host and device. A run may
// reach past the line's end; those bytes read as zero and are not written.

#include "quant/encoded.hpp"

namespace warpsmith::quant {

/// `make(i)` for each i, in a loop that a kernel need not unroll: for the paths that are seldom taken.
template <class T, int Count, class Make>
WS_HOST_DEVICE array<T, Count> one_by_one(const Make& make) {
  array<T, Count> values{};
#ifdef __CUDA_ARCH__
#pragma unroll 1
  for (int i = 0; i < Count; ++i) {
#pragma unroll
    for (int j = 0; j + 1 < Count; ++j) values[j] = values[j + 1];
    values[Count - 1] = make(i);
  }
#else
  for (int i = 0; i < Count; ++i) values[i] = make(i);
#endif
  return values;
}

/// The bytes of one run, which are `Count` words if it is whole.
template <int Count>
class RunBytes {
 public:
  WS_HOST_DEVICE RunBytes(const Encoded& e, Index line, Index run)
      : first_(e.data + (line * e.pitch) + (run * kBytes)),
        left_(e.line_bytes - (run * kBytes)),
        regular_(e.regular) {}

  [[nodiscard]] WS_HOST_DEVICE std::uint8_t* first() const { return first_; }

  /// To the same run of a later line.
  WS_HOST_DEVICE void advance(Index bytes) { first_ += bytes; }

  [[nodiscard]] WS_HOST_DEVICE Words<Count> load() const {
#ifdef __CUDA_ARCH__
    if (regular_ || whole_on(sizeof(Piece))) {
      Words<Count> words;
#pragma unroll
      for (int i = 0; i < Count; i += kPieceWords) {
        const Piece piece = reinterpret_cast<const Piece*>(first_)[i / kPieceWords];
#pragma unroll
        for (int j = 0; j < kPieceWords; ++j) words[i + j] = piece.words[j];
      }
      return words;
    }
#endif
    return one_by_one<std::uint32_t, Count>([&](int word) {
      std::uint32_t bits = 0;
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) {
        if ((4 * word) + byte < left_) bits |= std::uint32_t{first_[(4 * word) + byte]} << (8 * byte);
      }
      return bits;
    });
  }

  WS_HOST_DEVICE void store(Words<Count> words) const {
#ifdef __CUDA_ARCH__
    if (regular_ || whole_on(sizeof(Piece))) {
#pragma unroll
      for (int i = 0; i < Count; i += kPieceWords) {
        Piece piece;
#pragma unroll
        for (int j = 0; j < kPieceWords; ++j) piece.words[j] = words[i + j];
        reinterpret_cast<Piece*>(first_)[i / kPieceWords] = piece;
      }
      return;
    }
#pragma unroll 1
#endif
    for (int byte = 0; byte < kBytes; byte += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (byte + i < left_) first_[byte + i] = static_cast<std::uint8_t>(words[0] >> (8 * i));
      }
#pragma unroll
      for (int i = 0; i + 1 < Count; ++i) words[i] = words[i + 1];
    }
  }

  [[nodiscard]] WS_HOST_DEVICE bool whole_on(unsigned alignment) const {
    return left_ >= kBytes && reinterpret_cast<std::uintptr_t>(first_) % alignment == 0;
  }

 private:
  static constexpr int kBytes = 4 * Count;
  static constexpr int kPieceWords = Count & -Count;  ///< The widest access that divides the run.

  struct alignas(4 * kPieceWords) Piece {
    Words<kPieceWords> words;
  };

  std::uint8_t* first_;
  Index left_;
  bool regular_;
};

template <int N, class Codec>
WS_HOST_DEVICE auto run_bytes(Codec /*codec*/, const Encoded& e, Index line, Index step) {
  return RunBytes<N * Codec::kBits / 32>(e, line, static_cast<Index>(static_cast<std::uint64_t>(step) / N));
}

/// `values` with +0 after the first `count`.
template <int N>
WS_HOST_DEVICE Floats<N> zero_after(Floats<N> values, Index count) {
  if (count >= N) return values;
  const int kept = count < 0 ? 0 : static_cast<int>(count);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = i < kept ? values[i] : 0.0F;
  return values;
}

template <int N>
WS_HOST_DEVICE Floats<N> times(Floats<N> values, float factor) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= factor;
  return values;
}

}  // namespace warpsmith::quant
