#pragma once

// Finds the parts of a call of few rows from the bounds: first those of live rows, then the tiles of dead ones.
//
// TileCursor mixes the two and cannot count them. It also takes several times the instructions, each of which
// comes from DRAM while nothing else of so short a kernel can start.

#include "gemm/scaled/few_rows_block.cuh"

namespace warpsmith::scaled::few {

/// One walk over the groups by a whole warp, in search of a row of tiles.
struct Survey {
  unsigned live_tiles = 0;  ///< Rows of them.
  unsigned dead_tiles = 0;
  bool valid = true;
  Tile found;

  __device__ __forceinline__ Survey(const GroupTable& groups, unsigned wanted, bool dead) {
    const auto tiles_of = [](unsigned rows) { return (rows + kTileRows - 1) / kTileRows; };
#pragma unroll 1
    for (int base = 0; base < groups.count; base += kWarpSize) {
      const int group = base + lane_index();
      const bool sound = group >= groups.count || groups.valid(group);
      const GroupSpan span = group < groups.count && sound ? groups.span(group) : GroupSpan{};
      valid &= __all_sync(kWholeWarp, static_cast<int>(sound)) != 0;
      const unsigned live = tiles_of(span.live);
      const unsigned spare = tiles_of(span.extent - span.live);
      const unsigned within = wanted - (dead ? dead_tiles : live_tiles);
      live_tiles += __reduce_add_sync(kWholeWarp, live);
      dead_tiles += __reduce_add_sync(kWholeWarp, spare);
      if (found.group >= 0 || wanted >= (dead ? dead_tiles : live_tiles)) continue;
      const unsigned own = dead ? spare : live;
      const unsigned end = warp_prefix_sum(own);
      const int owner = __popc(__ballot_sync(kWholeWarp, static_cast<int>(end <= within)));
      const auto owners = [&](int value) { return __shfl_sync(kWholeWarp, value, owner); };
      found = {.group = base + owner,
               .row = owners((dead ? span.live : 0) + static_cast<int>((within - (end - own)) * kTileRows)),
               .start = owners(span.start),
               .live = owners(span.live),
               .extent = owners(span.extent)};
    }
  }
};

/// Its tile's group is negative if there is no such part.
__device__ __forceinline__ Part find_part(const Arguments& arguments, unsigned number) {
  const GemmCall& call = arguments.call;
  const unsigned across = arguments.column_tiles;
  // The first walk guesses that the part is a whole tile of live rows, and learns what a second needs.
  unsigned unit = number;
  int shift = 0;
  bool dead = false;
#pragma unroll 1
  for (bool guess = true;; guess = false) {
    const Survey survey(call.groups, unit / across, dead);
    Part part{survey.found};
    if (!survey.valid) {
      const auto row = static_cast<int>(unit / across * kTileRows);
      part.tile = {
          .group = row < call.groups.rows ? 0 : -1, .row = row, .extent = call.groups.rows, .poisoned = true};
      dead = true;
    } else if (guess) {
      const unsigned tiles = survey.live_tiles * across;
      shift = split_shift(tiles, arguments.stages);
      dead = number >= tiles << shift;
      if (dead && (call.epilogue == Epilogue::kScatter || number - (tiles << shift) >= survey.dead_tiles * across))
        return {};
      unit = dead ? number - (tiles << shift) : number >> shift;
      if (dead || shift > 0) continue;
    }
    part.tile.column = static_cast<int>(unit % across) * kTileColumns;
    part.rows = lesser((dead ? part.tile.extent : part.tile.live) - part.tile.row, kTileRows);
    if (dead) return part;
    part.number = static_cast<int>(number);
    part.splits = 1 << shift;
    const int split = part.number & (part.splits - 1);
    part.first = (split * arguments.stages) >> shift;
    part.end = ((split + 1) * arguments.stages) >> shift;
    return part;
  }
}

}  // namespace warpsmith::scaled::few
