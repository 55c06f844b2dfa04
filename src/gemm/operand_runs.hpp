#pragma once

// A tile's operands as strided runs of elements, for the backends that load them without TMA.

#include "gemm/gemm.hpp"

namespace warpsmith {

/// Elements from `count` on, which may be negative, read as zeros.
template <class T>
struct Run {
  const T* data = nullptr;
  Index stride = 0;
  int count = 0;
};

/// From row `m` of the tile and depth `k`: along the tile's rows if the call sums rows, otherwise along the depth.
template <class T>
WS_HOST_DEVICE Run<T> run_of_a(const GemmCall& call, const Tile& tile, int m, int k) {
  const int row = call.sums_rows ? k : tile.row + m;
  const int column = call.sums_rows ? tile.row + m : k;
  if (row >= (call.sums_rows ? tile.depth : tile.live)) return {};
  const int source = call.source_row(tile.start + row);
  if (source < 0) return {};
  return {call.a.at<const T>(source, column), call.a.column_stride, call.a.columns - column};
}

/// From depth `k` and column `n` of the tile: along the depth, or along the columns to the end of their panel.
template <class T>
WS_HOST_DEVICE Run<T> run_of_b(const GemmCall& call, const Tile& tile, int k, int n, bool along_depth) {
  const auto [column, left] = call.source(tile.column + n);
  if (k >= tile.depth || left <= 0) return {};
  const T* data =
      call.sums_rows ? call.b.at<const T>(tile.start + k, column) : call.b.at<const T>(k, column, tile.group);
  return along_depth ? Run<T>{data, call.b.row_stride, tile.depth - k} : Run<T>{data, call.b.column_stride, left};
}

}  // namespace warpsmith
