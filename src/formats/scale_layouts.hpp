#pragma once

// Where a scale lies in its buffer, for host and device. In every layout the offset of (r, c) is a function of r
// plus a function of c, so a transposed grid is the same two axes exchanged.

#include "core/base.hpp"
#include "warpsmith/quant.hpp"

namespace warpsmith {

struct GridAxis {
  Index count = 0;
  Index padded = 0;
  Index stride = 1;
  int group_shift = 0;  ///< Each 2^group_shift entries, the offset moves by `group_jump` as well,
  Index group_jump = 0;
  int quarter_jump = 0;  ///< and by this for each quarter of a group of 128.

  [[nodiscard]] WS_HOST_DEVICE Index offset(Index index) const {
    if (group_shift == 0) return index * stride;
    const int within_group = ((static_cast<int>(index) >> 5) & 3) * quarter_jump;
    return (index * stride) + ((index >> group_shift) * group_jump) + within_group;
  }
};

struct ScaleGrid {
  GridAxis rows;
  GridAxis columns;

  /// `blocks_go_down` says that a block is G x 1, so that the rows count blocks.
  static ScaleGrid of(ScaleLayout layout, Index rows, Index columns, bool blocks_go_down) {
    const Index rows4 = round_up(rows, 4);
    const Index columns4 = round_up(columns, 4);
    const Index rows128 = round_up(rows, 128);
    const Index columns128 = round_up(columns, 128);
    switch (layout) {
      case ScaleLayout::kColumn:
        return {{rows, rows4, 1}, {columns, columns, rows4}};
      case ScaleLayout::kPacked:
        return {{rows, rows4, 4}, {columns, columns4, 1, 2, (4 * rows4) - 4}};
      case ScaleLayout::kPadded:
        if (blocks_go_down) return {{rows, rows4, columns128}, {columns, columns128, 1}};
        return {{rows, rows128, columns4}, {columns, columns4, 1}};
      case ScaleLayout::kSwizzled:
        return {{rows, rows128, 16, 7, 128 * (columns4 - 16), 4 - 512}, {columns, columns4, 1, 2, 512 - 4}};
      case ScaleLayout::kRow:
        break;
    }
    return {{rows, rows, columns}, {columns, columns, 1}};
  }

  [[nodiscard]] ScaleGrid transposed() const { return {columns, rows}; }

  [[nodiscard]] WS_HOST_DEVICE Index offset(Index row, Index column) const {
    return rows.offset(row) + columns.offset(column);
  }

  [[nodiscard]] WS_HOST_DEVICE Index size() const { return rows.padded * columns.padded; }
  [[nodiscard]] WS_HOST_DEVICE Index padding() const { return size() - (rows.count * columns.count); }

  /// The offset of one of the `padding()` entries that no block has.
  [[nodiscard]] WS_HOST_DEVICE Index padding_offset(Index index) const {
    const Index below = (rows.padded - rows.count) * columns.padded;
    if (index < below) return offset(rows.count + (index / columns.padded), index % columns.padded);
    return offset((index - below) % rows.count, columns.count + ((index - below) / rows.count));
  }
};

}  // namespace warpsmith
