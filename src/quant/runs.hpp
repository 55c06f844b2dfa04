#pragma once

// Reads and writes a run of N codes that starts at a multiple of N along a line, for host and device. A run may
// reach past the line's end; those bytes read as zero and are not written.

#include "formats/philox.hpp"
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

/// The codes of a run under any rule but NVFP4's. `multiplier` is a float, or one for each value.
template <int N, class Codec, class Multiplier>
WS_HOST_DEVICE CodeWords<Codec, N> encode_run(Codec /*codec*/, const Encoded& e, Index step, Floats<N> values,
                                              const Multiplier& multiplier) {
  constexpr bool kNanSpoils = Codec::kElement == Element::kE2M1;
  if constexpr (std::is_same_v<Multiplier, float>) {
    if (kNanSpoils && std::isnan(multiplier)) return {};
    values = times<N>(values, multiplier);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
      values[i] = kNanSpoils && std::isnan(multiplier[i]) ? 0.0F : values[i] * multiplier[i];
  }
  // The codes that pad a line are zero whatever the multiplier.
  if (Codec::kUnit > 1 && !e.regular) values = zero_after<N>(values, e.steps - step);
  return Codec::template encode<N>(values);
}

template <int N, class Multiplier>
WS_HOST_DEVICE void store_run(const Encoded& e, Index line, Index step, const Floats<N>& values,
                              const Multiplier& multiplier) {
  with_codec(e.element, [&](auto codec) {
    run_bytes<N>(codec, e, line, step).store(encode_run<N>(codec, e, step, values, multiplier));
  });
}

/// A block of NVFP4 as it is cast: through the Hadamard transform, if there is one.
WS_HOST_DEVICE Floats<kRun> transformed(const Encoded& e, Floats<kRun> values) {
  if (!e.hadamard) return values;
  values = hadamard(values, e.hadamard_weights);
#pragma unroll
  for (float& value : values) value = round_to<BFloat16>(value);
  return values;
}

/// Those of one block, from the key and the offset in `state`.
WS_HOST_DEVICE Words<kRun / 4> random_bytes(const Words<4>& state, std::uint64_t subsequence) {
  const auto joined = [&](int i) { return state[i] | (std::uint64_t{state[i + 1]} << 32U); };
  return philox_draw(joined(0), subsequence, joined(2));
}

/// Settles the scale of one block of NVFP4, and writes its codes if there is a place for them.
WS_HOST_DEVICE void cast_two_level_block(const Encoded& e, bool given_scales, const Words<4>& random_state,
                                         Index line, Index step, Floats<kRun> values, float amax) {
  const float multiplier =
      e.settle(TwoLevelScaling(e.amax_of(line), e.fast_math), given_scales, amax, e.scale_offset(line, step), true);
  if (e.data == nullptr) return;
  const float zero = e.fast_math ? 0.0F : -0.0F;  // Adding -0 changes nothing.
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = fmaf(values[i], multiplier, zero);
  values = zero_after<kRun>(values, e.steps - step);
  run_bytes<kRun>(E2M1Codec{}, e, line, step)
      .store(e.stochastic ? E2M1Codec::encode<kRun>(values, random_bytes(random_state, e.subsequence(line, step)))
                          : E2M1Codec::encode<kRun>(values));
}

/// A run as it is stored. Loading does not wait for the data, so several loads can be in flight together.
template <int N>
struct CodedRun {
  CodeWords<E5M6Codec, N> words;  ///< Narrower codes fill the first.
  std::uint32_t scale;            ///< Of the first code.

  static WS_HOST_DEVICE CodedRun load(const Encoded& e, Index line, Index step) {
    return load(e, line, step, e.scale_offset(line, step));
  }

  static WS_HOST_DEVICE CodedRun load(const Encoded& e, Index line, Index step, Index scale_offset) {
    CodedRun run{};
    with_codec(e.element, [&](auto codec) {
      const auto loaded = run_bytes<N>(codec, e, line, step).load();
#pragma unroll
      for (int i = 0; i < N * codec.kBits / 32; ++i) run.words[i] = loaded[i];
    });
    run.scale = e.load_scale(scale_offset);
    return run;
  }

  [[nodiscard]] WS_HOST_DEVICE Floats<N> unscaled(Element element) const {
    return with_codec(element, [&]<class Codec>(Codec) {
      CodeWords<Codec, N> used;
#pragma unroll
      for (int i = 0; i < N * Codec::kBits / 32; ++i) used[i] = words[i];
      return Codec::template decode<N>(used);
    });
  }

  /// Values past the line's end are anything.
  [[nodiscard]] WS_HOST_DEVICE Floats<N> values(const Encoded& e, Index line, Index step) const {
    Floats<N> result = unscaled(e.element);
    if (e.block.step_shift > 0) return times<N>(result, e.factor(line, scale));
    const Index line_offset = e.grid.rows.offset(line >> e.block.line_shift);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (step + i < e.steps)
        result[i] *= e.scaling.value(e.load_scale(line_offset + e.grid.columns.offset(step + i)));
    }
    return result;
  }
};

/// One value, by its row and column.
WS_HOST_DEVICE float decoded_at(const Encoded& e, Index row, Index column) {
  constexpr int kLeast = E5M6Codec::kUnit;
  const Index line = e.transposed ? column : row;
  const Index step = e.transposed ? row : column;
  const Floats<kLeast> values = CodedRun<kLeast>::load(e, line, step - (step % kLeast)).unscaled(e.element);
  float value = values[0];
#pragma unroll
  for (int i = 1; i < kLeast; ++i) value = step % kLeast == i ? values[i] : value;
  return value * e.factor(line, e.load_scale(e.scale_offset(line, step)));
}

}  // namespace warpsmith::quant
