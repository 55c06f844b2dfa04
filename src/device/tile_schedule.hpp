#pragma once

// How every GEMM is cut into tiles, and in what order: plain arithmetic for host and device.
//
// Work is numbered in units, group by group. A unit is one tile for each block of a cluster, and never spans two
// groups, so a cluster's blocks always run the same number of steps.

#include <cstdint>

#include "core/operands.hpp"

namespace warpsmith {

struct GroupSpan {
  int start = 0;
  int live = 0;    ///< The group's own rows.
  int extent = 0;  ///< Those and the dead rows up to the next group.
};

/// Groups, as a call's bounds describe them.
struct GroupTable {
  Vector bounds;  ///< If absent, one group has all the rows.
  int count = 0;
  int rows = 0;
  int alignment = 1;
  int capacity = -1;  ///< Rows for each group in the masked form, otherwise negative.
  int granule = 1;    ///< A power of two that divides every valid bound.

  [[nodiscard]] WS_HOST_DEVICE int bound(int group) const { return bounds ? bounds.at<std::int32_t>(group) : rows; }
  [[nodiscard]] WS_HOST_DEVICE int lowest_bound(int group) const {
    return capacity >= 0 || group == 0 ? 0 : bound(group - 1);
  }
  [[nodiscard]] WS_HOST_DEVICE int highest_bound() const { return capacity >= 0 ? capacity : rows; }
  [[nodiscard]] WS_HOST_DEVICE bool valid(int group) const {
    return bound(group) >= lowest_bound(group) && bound(group) <= highest_bound() &&
           (bound(group) & (granule - 1)) == 0;
  }

  /// Only for a table whose groups are all valid.
  [[nodiscard]] WS_HOST_DEVICE GroupSpan span(int group) const {
    if (capacity >= 0) return {group * capacity, bound(group), capacity};
    const auto aligned = [this](int row) { return lesser((row + (alignment - 1)) / alignment * alignment, rows); };
    const int start = aligned(lowest_bound(group));
    const int end = bound(group);
    return {start, end > start ? end - start : 0, (group == count - 1 ? rows : aligned(end)) - start};
  }
};

/// The operand that both blocks of a cluster read.
enum class Shared : std::uint8_t { kNone, kA, kB };

/// One block's share of a unit. Rows count from the start of the group's result.
struct alignas(16) Tile {
  int group = -1;  ///< Negative once the work is done.
  int row = 0;
  int column = 0;  ///< May be past the last one, for a block that only keeps its cluster company.
  int start = 0;   ///< Where the group's rows start in the tall operands.
  int live = 0;    ///< Result rows from here on hold no product.
  int extent = 0;  ///< Result rows from here on are not written.
  int depth = 0;   ///< The length of the sums.
  Shared shared = Shared::kNone;
  bool poisoned = false;  ///< The bounds are invalid, so dead rows, which is all of them, get NaN.
};

struct TileSchedule {
  /// Tiles are walked down bands of this many rows of tiles, so that those in flight share operands in L2.
  static constexpr int kBand = 16;

  GroupTable groups;
  bool sums_rows = false;  ///< The sums run over a group's rows, and each group has a result of `rows` rows.
  bool adds = false;       ///< The result is added to the output, so dead rows need no tile.
  int rows = 0;
  int columns = 0;
  int depth = 0;  ///< Unless `sums_rows`.
  int tile_rows = 0;
  int tile_columns = 0;
  int cluster = 1;  ///< 1 or 2.

  /// With no groups at all, the dead rows still need one to belong to.
  [[nodiscard]] WS_HOST_DEVICE int group_count() const {
    return groups.count == 0 && !sums_rows ? 1 : groups.count;
  }

  /// The first tile of a group, which has all that its others are made from.
  [[nodiscard]] WS_HOST_DEVICE Tile first_tile(int group, bool poisoned) const {
    const GroupSpan span =
        poisoned || groups.count == 0 ? GroupSpan{0, 0, group == 0 ? groups.rows : 0} : groups.span(group);
    Tile tile{.group = group, .start = span.start, .live = span.live, .extent = span.extent, .depth = depth};
    if (sums_rows) {
      tile.live = span.live > 0 ? rows : 0;
      tile.extent = rows;
      tile.depth = span.live;
    }
    tile.poisoned = poisoned;
    if (adds && !poisoned) tile.extent = tile.live;
    return tile;
  }

  [[nodiscard]] WS_HOST_DEVICE int column_tiles() const { return (columns + tile_columns - 1) / tile_columns; }

  /// A cluster takes two tiles one above the other. In an odd last row of tiles it takes two side by side.
  [[nodiscard]] WS_HOST_DEVICE int units(int extent) const {
    const int row_tiles = (extent + tile_rows - 1) / tile_rows;
    return (row_tiles / cluster * column_tiles()) + (row_tiles % cluster * ((column_tiles() + 1) / 2));
  }

  /// The tile of block `rank` in a group's unit number `unit`.
  [[nodiscard]] WS_HOST_DEVICE Tile tile(Tile first, int unit, int rank) const {
    const int unit_rows = (first.extent + tile_rows - 1) / tile_rows / cluster;
    const int stacked = unit_rows * column_tiles();
    int top = unit_rows * cluster * tile_rows;
    if (unit < stacked) {
      const int band = kBand / cluster;
      const int band_top = unit / (band * column_tiles()) * band;
      const int height = lesser(band, unit_rows - band_top);
      const int within = unit - (band_top * column_tiles());
      top = (band_top + (within % height)) * cluster * tile_rows;
      first.row = top + (rank * tile_rows);
      first.column = within / height * tile_columns;
      first.shared = cluster == 1 ? Shared::kNone : Shared::kB;
    } else {
      first.row = top;
      first.column = (((unit - stacked) * 2) + rank) * tile_columns;
      first.shared = Shared::kA;
    }
    if (top >= first.live) first.depth = 0;
    return first;
  }
};

}  // namespace warpsmith
