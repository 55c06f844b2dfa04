// NVFP4 on staged tiles. A block is one run, so a thread casts it alone.

#include "quant/cast_kernels.hpp"
#include "quant/tile_kernel.cuh"

namespace warpsmith::quant {
namespace {

__device__ __forceinline__ float amax_of_run(const Floats<kRun>& values) {
  return float_of(amax_of_words<float, false, kRun>([&](int i) { return bits_of(values[i]); }));
}

// Raises an output's amax, or that of each of its lines, to the tile's. A maximum is the same in any order.
template <class T>
struct TileAmax {
  // The cast starts where this ends, on tiles that are still in the cache.
  static constexpr bool kBackwards = true;

  const CastCall& call;
  const Encoded& out;
  const StagedTile<T>& tile;
  RunTable& table;

  __device__ __forceinline__ void run() const {
    if (out.hadamard) {
      find_transformed_amaxes();
    } else {
      tile.template find_amaxes<false>(out.transposed, table);
    }
    __syncthreads();
    if (warp_index() != 0) return;
    const auto raise = [&](Index line, unsigned amax) {
      if (amax != 0) atomicMax(reinterpret_cast<unsigned*>(&out.amax_of(line)), amax);
    };
    unsigned of_tile = 0;
#pragma unroll
    for (int line = lane_index(); line < kTileSide; line += kWarpSize) {
      unsigned amax = 0;
#pragma unroll
      for (const auto& of_run : table.at) amax = max(amax, of_run[line]);
      if (out.amax_per_line) raise(TilePart(tile, out).lines.first + line, amax);  // Past the edge it is zero.
      of_tile = max(of_tile, amax);
    }
    of_tile = __reduce_max_sync(kWholeWarp, of_tile);
    if (!out.amax_per_line && lane_index() == 0) raise(0, of_tile);
  }

  __device__ __forceinline__ void find_transformed_amaxes() const {
    __syncthreads();
#pragma unroll 2
    for (int i = 0; i < ThreadRuns::kLines; ++i) {
      const Floats<kRun> values =
          hadamard(tile.run(out.transposed, ThreadRuns::line(i), ThreadRuns::run()), out.hadamard_weights);
      // Rounding keeps the order, so the greatest alone needs it.
      table.at[ThreadRuns::run()][ThreadRuns::line(i)] = bits_of(round_to<BFloat16>(amax_of_run(values)));
    }
  }
};

template <class T>
struct TwoLevelCast {
  static constexpr bool kBackwards = false;

  const CastCall& call;
  const Encoded& out;
  const StagedTile<T>& tile;
  RunTable& table;

  __device__ __forceinline__ void run() const {
    if (out.scales == nullptr) return;

    const bool square = out.shared.line_shift > 0;
    if (square) tile.template find_amaxes<false>(out.transposed, table);
    if (square || out.transposed) __syncthreads();
    if (square) table.share_among(kRun);
    const bool usual = !(square || out.amax_per_line || out.fast_math || call.given_scales || out.data == nullptr ||
                         (out.hadamard && !out.transposed));
    const TilePart part(tile, out);
    if (!usual || part.lines.live < kTileSide || part.steps.live < kTileSide || !out.regular) {
      cast_any(part);
    } else if (out.transposed) {
      out.stochastic ? cast_usual<true, true>(part) : cast_usual<true, false>(part);
    } else {
      out.stochastic ? cast_usual<false, true>(part) : cast_usual<false, false>(part);
    }
  }

  __device__ __forceinline__ void cast_any(const TilePart& part) const {
#pragma unroll 1
    for (int index = ThreadRuns::line(0); index < part.end_line(); index += ThreadRuns::kLines) {
      const Floats<kRun> values = transformed(out, tile.run(out.transposed, index, ThreadRuns::run()));
      const float amax =
          out.shared.line_shift > 0 ? float_of(table.at[ThreadRuns::run()][index]) : amax_of_run(values);
      cast_two_level_block(out, call.given_scales, call.random_state(), part.lines.first + index, part.step(),
                           values, amax);
    }
  }

  // The cast is bound by its instructions, so a whole, aligned tile with none of the variants has a loop of its
  // own.
  template <bool Down, bool Stochastic>
  __device__ __forceinline__ void cast_usual(const TilePart& part) const {
    Words<4> random_state = Stochastic ? call.random_state() : Words<4>{};
    // This tells the compiler that the key is the same across the warp, so that its rounds take no registers.
    if constexpr (Stochastic) {
#pragma unroll
      for (std::uint32_t& word : random_state) word = __shfl_sync(kWholeWarp, word, 0);
    }
    const TwoLevelScaling rule(*out.amax, false);
    const Index line = part.lines.first + ThreadRuns::line(0);
    auto* scale = static_cast<std::uint8_t*>(out.scales) + out.grid.offset(line, part.step() >> kRunShift);
    const Index spacing = out.four_lines_on();
    std::uint8_t* codes = run_bytes<kRun>(E2M1Codec{}, out, line, part.step()).first();
#pragma unroll
    for (int i = 0; i < ThreadRuns::kLines; ++i, scale += spacing, codes += ThreadRuns::kLines * out.pitch) {
      Floats<kRun> values = tile.run(Down, ThreadRuns::line(i), ThreadRuns::run());
      if constexpr (Down) values = transformed(out, values);
      const BlockScale chosen = rule.choose(amax_of_run(values));
      *scale = static_cast<std::uint8_t>(chosen.stored);
      const Floats<kRun> scaled = times<kRun>(values, chosen.multiplier);
      const Words<2> words =
          Stochastic ? E2M1Codec::encode<kRun>(
                           scaled, out.random_bytes(random_state, line + (i * ThreadRuns::kLines), part.step()))
                     : E2M1Codec::encode<kRun>(scaled);
      *reinterpret_cast<uint2*>(codes) = {words[0], words[1]};
    }
  }
};

}  // namespace

void cast_two_level_tiles(const CastCall& call, const Target& target) {
  CastCall rest = call;
  if (call.finds_amax) {
    launch_tiles<TileAmax>(call, target);
    rest.source.clamp_counts = nullptr;
  }
  if (call.first.scales != nullptr || call.second.scales != nullptr) launch_tiles<TwoLevelCast>(rest, target);
}

}  // namespace warpsmith::quant
