#pragma once

// From stored codes and scales to values, for host and device.

#include "quant/runs.hpp"

namespace warpsmith::quant {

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
