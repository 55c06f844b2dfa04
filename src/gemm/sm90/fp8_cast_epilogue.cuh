#pragma once

// Epilogues that cast their results to FP8. Each half of a tile's row is one block, in the registers of four lanes.

#include "activation/glu.hpp"
#include "gemm/sm90/drain.cuh"
#include "gemm/sm90/fp8_math.cuh"
#include "quant/amax.cuh"

namespace warpsmith::sm90 {

struct CastEpilogue : EpilogueBase {
  using Out = BFloat16;

  __device__ __forceinline__ void finish(const Piece& first, const Piece& second, const Tile& tile) const {
    cast(first, plan().y, tile, tile.column, 0);
    const int middle = tile.column + kHalfColumns;
    if (middle < arguments.call.out.columns) cast(second, plan().y, tile, middle, 1);
  }

 protected:
  [[nodiscard]] __device__ __forceinline__ const scaled::Fp8Plan& plan() const {
    return static_cast<const Fp8Arguments&>(arguments).fp8;
  }

  /// The multipliers of the lane's two rows. Lanes 0 and 1 of each four settle a row each.
  __device__ __forceinline__ static float2 settle(const Piece& values, const Fp8Result& out, const Tile& tile,
                                                  int column) {
    const auto greater = quant::greater_magnitudes<Out, false>;
    unsigned upper = 0;
    unsigned lower = 0;
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      upper = greater(upper, values[i]);
      lower = greater(lower, values[i + 1]);
    }
    const unsigned both = greater(__byte_perm(upper, lower, 0x5410), __byte_perm(upper, lower, 0x7632));
    const int lane = lane_index();
    const BlockScale scale =
        out.scaling.choose(float_of(quant::amax_in<Out>(LaneGroup<4>{}.reduce(both, greater), lane % 2)));
    const int row = tile.row + (lane / 4) + (lane % 2 * 8);
    if (lane % 4 < 2 && row < tile.extent) {
      out.scales.data[out.scales.offset(tile.start + row, column / kFp8Depth)] = float_of(scale.stored);
    }
    return {__shfl_sync(kWholeWarp, scale.multiplier, 0, 4), __shfl_sync(kWholeWarp, scale.multiplier, 1, 4)};
  }

  __device__ __forceinline__ void cast(const Piece& values, const Fp8Result& out, const Tile& tile, int column,
                                       int box) const {
    const float2 multipliers = settle(values, out, tile, column);
    const auto codes = [&](int i) {
      const float2 pair = unpack<Out>(values[i]);
      const float multiplier = i % 2 == 0 ? multipliers.x : multipliers.y;
      return narrow_pair<Float8E4M3>(pair.x * multiplier, pair.y * multiplier);
    };
    const auto word = [&](int i) { return codes(i) | (codes(i + 2) << 16U); };
    const int lane = lane_index();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      char* const line = buffer + Swizzled::offset(lane % 16, (8 * box) + (2 * i) + (lane / 16));
      cute::SM90_U32x4_STSM_N::copy(word(8 * i), word((8 * i) + 1), word((8 * i) + 4), word((8 * i) + 5),
                                    *reinterpret_cast<cute::uint128_t*>(line));
    }
    __syncwarp();
    std::uint8_t* to =
        out.codes + ((tile.start + tile.row + (lane / 8)) * out.pitch) + column + (Index{lane % 8} * 16);
#pragma unroll
    for (int line = lane / 8, i = 0; i < 4; ++i, line += 4, to += 4 * out.pitch) {
      // A word holds two codes of one run of eight, and two of the next.
      const uint4 mixed = *reinterpret_cast<const uint4*>(buffer + Swizzled::offset(line, (8 * box) + (lane % 8)));
      if (tile.row + line >= tile.extent) continue;
      *reinterpret_cast<uint4*>(to) = {__byte_perm(mixed.x, mixed.y, 0x5410), __byte_perm(mixed.z, mixed.w, 0x5410),
                                       __byte_perm(mixed.x, mixed.y, 0x7632),
                                       __byte_perm(mixed.z, mixed.w, 0x7632)};
    }
  }
};

/// The gated activation, where a tile's row holds one block of gates and one of ups.
struct GluCastEpilogue : CastEpilogue {
  /// Each half of the tile has a panel of gates and then a panel of ups.
  __device__ __forceinline__ void finish(const Piece& first, const Piece& second, const Tile& tile) const {
    const scaled::Fp8Plan& all = plan();
    const GluOptions& options = arguments.call.glu;
    Piece gate;
    Piece up;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      gate[i] = (i < 16 ? first : second)[i % 16];
      up[i] = (i < 16 ? first : second)[16 + (i % 16)];
    }
    const int column = tile.column / 2;
    if (all.preactivation.codes != nullptr) {
      cast(gate, all.preactivation, tile, column, 0);
      cast(up, all.preactivation, tile, arguments.call.out.columns + column, 1);
    }
    with_glu_form<false>(options, [&]<GluForm Form>(std::integral_constant<GluForm, Form>) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const float2 gates = unpack<Out>(gate[i]);
        const float2 ups = unpack<Out>(up[i]);
        gate[i] =
            pack<Out>(GluElement<Form>(gates.x, ups.x, options).y(), GluElement<Form>(gates.y, ups.y, options).y());
      }
    });
    cast(gate, all.y, tile, column, 0);
  }
};

}  // namespace warpsmith::sm90
