#pragma once

// The arguments and the shared memory of the kernel of few rows.

#include "device/shared_memory.cuh"
#include "device/warp.cuh"
#include "gemm/scaled/few_rows_packing.cuh"

namespace warpsmith::scaled::few {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kCodeSlots = 3;

struct Arguments {
  int stages;
  int column_tiles;
  int group_lines;  ///< From one group's matrix to the next. This or `group_steps` is 0.
  int group_steps;
  bool scales_in_words;  ///< Each four scales along a matrix's line make an aligned word.
  bool stores_plainly;   ///< The result is bfloat16 in aligned fours.
  const uint4* a;
  float4* saved_sums;
  int* arrivals;
  GemmCall call;
  quant::Encoded b;
};

/// Codes of `Codec`, with a `Scale` for each block.
template <class Codec, class Scale>
struct Weights {
  using Codes = Codec;
  static constexpr bool kPowersOfTwo = std::is_same_v<Scale, Float8E8M0>;
  static constexpr int kBlock = kPowersOfTwo ? 32 : 16;
  static constexpr int kPieceCodes = 128 / Codec::kBits;
  static constexpr int kPieceChunks = kPieceCodes / kChunk;
  static constexpr int kQuads = kPieces * kPieceCodes / kBlock / 4;  ///< Fours of scales in a stage of a line.

  /// E2M1 is first read as its value · 2^-126. E4M3 scales have the room to take this much of that back, which
  /// saves a multiplication for each pair, and the sums take the rest.
  static constexpr float kInScales = kPowersOfTwo ? 1.0F : 0x1p119F;
  static constexpr float kInSums = kPowersOfTwo ? 1.0F : 0x1p7F;
};

/// Stages `first` to `end` of a tile, which has none if its rows are dead.
struct Part {
  Tile tile;
  int rows = 0;
  int first = 0;
  int end = 0;
  int number = 0;  ///< Among all the call's. A tile's are neighbours.
  int splits = 1;
};

struct Block {
  /// 128 bytes of each row, whose pieces are in the order of wgmma's widest swizzle.
  using RowPanel = array<array<uint4, 8>, kTileRows>;

  array<array<array<uint4, kPieces>, kTileColumns>, kCodeSlots> codes;
  union {
    array<array<RowPanel, 4>, 2> rows;
    array<array<array<float, kTileColumns + 4>, kTileRows>, 2> sums;  ///< Of each half of the stages.
  };
  array<array<uint2, std::size_t{4} * kTileColumns>, 2> scales;  ///< As bfloat16.
  array<Part, std::size_t{2} * kWarps> parts;

  /// Odd lines have their halves exchanged, which spreads a warp's reads over the banks.
  __device__ __forceinline__ uint4& code_piece(int slot, int line, int index) {
    return codes[slot][line][index ^ (line % 2 * 4)];
  }
  __device__ __forceinline__ uint4& row_piece(int stage, int row, int index) {
    return rows[stage & 1][index / 8][row][(index % 8) ^ (row % 8)];
  }
};
static_assert(sizeof(Block) <= kSharedBytes);

}  // namespace warpsmith::scaled::few
