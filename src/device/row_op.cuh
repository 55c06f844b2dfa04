#pragma once

// What an op of row_kernels.cuh has unless it says otherwise, and the steps that both kernels take with it.

#include "device/packet.cuh"
#include "device/row_plan.hpp"

namespace warpsmith {

/// One reduction and then the row written, with nothing kept by column. T sets the width of a packet.
template <class T>
struct RowOp {
  static constexpr int kLanes = kLanesOf<T>;
  static constexpr bool kReduces = true;
  static constexpr bool kWritesRows = true;
  static constexpr int kColumnInputs = 0;
  static constexpr int kColumnSums = 0;
  static constexpr bool kSharedWeights = false;
  static constexpr int kResidentThreads = kRowBlockThreads;
  static constexpr int kThreadColumns = kRegisterColumns;
  static constexpr int kSparePackets = 0;
  using SecondStat = void;
  struct Columns {};
};

namespace row_kernels {

/// The reductions of one row. `total(stat)` makes a pass over the row and returns its group's total.
template <class Op, class Reducer, class Total>
__device__ __forceinline__ void summarise(const Op& op, typename Op::Row& row, Index index, bool leads,
                                          const Reducer& reducer, const Total& total) {
  typename Op::Stat stat{};
  if constexpr (Op::kReduces) stat = total(stat);
  op.finish(row, stat, index, leads);
  if constexpr (requires { row.settled; }) {
    // Groups that reduce together repeat together, but a row's bits do not depend on its neighbours.
    if (!reducer.any(!row.settled)) return;
    const auto second = total(typename Op::SecondStat{});
    if (!row.settled) op.finish(row, second, index, leads);
  } else if constexpr (!std::is_void_v<typename Op::SecondStat>) {
    op.finish(row, total(typename Op::SecondStat{}), index, leads);
  }
}

template <class Op>
concept BeginsRows = requires(const Op& op) { op.begin_row(Index{}); };

template <class Op>
__device__ __forceinline__ Op::Row begin_row(const Op& op, Index index) {
  if constexpr (BeginsRows<Op>) {
    return op.begin_row(index);
  } else {
    return {};
  }
}

/// A slice of each of an op's column inputs, on its way from memory.
template <class Op>
struct ColumnLoads {
  cuda::std::array<ColumnValues<Op::kLanes>, Op::kColumnInputs> values;

  static __device__ __forceinline__ ColumnLoads start(const Op& op, const Slice<Op::kLanes>& slice) {
    ColumnLoads loads{};
    if constexpr (Op::kColumnInputs > 0) {
#pragma unroll
      for (int i = 0; i < Op::kColumnInputs; ++i) loads.values[i] = loads.values[i].load(op.column_input(i), slice);
    }
    return loads;
  }

  [[nodiscard]] __device__ __forceinline__ Op::Columns columns(const Op& op) const {
    if constexpr (Op::kColumnInputs > 0) {
      return [&]<int... I>(cuda::std::integer_sequence<int, I...>) {
        return op.begin_columns(values[I].floats(op.column_input(I).dtype)...);
      }(cuda::std::make_integer_sequence<int, Op::kColumnInputs>{});
    } else {
      return {};
    }
  }
};

}  // namespace row_kernels
}  // namespace warpsmith
