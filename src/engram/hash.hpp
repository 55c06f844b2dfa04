#pragma once

// The n-gram hash. Each call is a pass that does one token at a time, on a thread of either backend.

#include <climits>

#include "core/target.hpp"
#include "engram/streams.hpp"

namespace warpsmith::engram {

inline constexpr int kNoRow = -1;

WS_HOST_DEVICE std::uint64_t hash_term(Index id, Index multiplier) {
  return static_cast<std::uint64_t>(id) * static_cast<std::uint64_t>(multiplier);
}

WS_HOST_DEVICE bool is_table(Index size, Index offset) {
  return size > 0 && offset >= 0 && offset + size <= INT_MAX;
}

WS_HOST_DEVICE int table_row(std::uint64_t hash, Index size, Index offset) {
  if (!is_table(size, offset)) return kNoRow;
  const Index remainder = static_cast<Index>(hash) % size;
  return static_cast<int>(offset + (remainder < 0 ? remainder + size : remainder));
}

struct HashCall {
  Matrix ids;
  Matrix multipliers;
  StreamRows sizes;
  Matrix offsets;
  StreamRows rows;
  Index tables = 0;  ///< For each length.

  [[nodiscard]] Index count() const { return multipliers.rows * ids.rows; }

  WS_HOST_DEVICE void operator()(Index item) const {
    const Index layer = item / ids.rows;
    const Index token = item - (layer * ids.rows);
    const Vector out = rows.row(layer, token);  // NOLINT(*-suspicious-call-argument): its axes are these.
    std::uint64_t hash = 0;
    for (Index back = 0; back < ids.columns; ++back) {
      hash ^= hash_term(ids.integer(token, back), multipliers.at<Index>(layer, back));
      for (Index table = 0; back > 0 && table < tables; ++table) {
        const Index column = ((back - 1) * tables) + table;
        out.at<int>(column) =
            table_row(hash, sizes.row(layer, back - 1).at<int>(table), offsets.at<int>(layer, column));
      }
    }
  }
};

struct RowsCall {
  Matrix input_ids;
  Matrix position_ids;
  Vector classes;
  Vector multipliers;
  Matrix sizes;
  Matrix rows;
  int* depth = nullptr;
  Index vocabulary = 0;
  Index pad_id = 0;

  [[nodiscard]] Index count() const { return input_ids.size(); }

  WS_HOST_DEVICE void operator()(Index token) const {
    const Index sequence = token / input_ids.columns;
    const Index place = token - (sequence * input_ids.columns);
    const Index longest = sizes.rows + 1;
    int earlier = 0;
    while (earlier < lesser(longest, place) &&
           (!position_ids || position_ids.integer(sequence, place - earlier) != 0)) {
      ++earlier;
    }
    depth[token] = earlier;

    std::uint64_t hash = 0;
    bool known = true;
    Index offset = 0;
    for (Index back = 0; back < longest; ++back) {
      const Index id = back <= earlier ? input_ids.integer(sequence, place - back) : pad_id;
      known = known && id < vocabulary;
      hash ^= hash_term(known && id >= 0 ? classes.at<int>(id) : id, multipliers.at<Index>(back));
      for (Index table = 0; back > 0 && table < sizes.columns; ++table) {
        const int size = sizes.at<int>(back - 1, table);
        rows.at<int>(token, ((back - 1) * sizes.columns) + table) = known ? table_row(hash, size, offset) : kNoRow;
        offset += size;
      }
    }
  }
};

struct HashKernels {
  void (*hash)(const HashCall&, const Target&);
  void (*rows)(const RowsCall&, const Target&);
};

extern const HashKernels kHashCuda;

}  // namespace warpsmith::engram
