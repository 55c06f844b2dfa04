#pragma once

// The passes round a product that another library makes, such as PyTorch. Its grouped kernels take no gather, trust
// their bounds, give bfloat16 alone, and leave dead rows and empty groups unwritten.

#include "gemm/row_epilogue.hpp"

namespace warpsmith::handover {

/// Whether `op` would go to the portable kernel, and nobody has asked for that kernel for this op.
bool is_untuned(std::string_view op, Device device);

/// Writes int32 [E + 1]: where each group's padding ends, and then 0. Bad bounds, which include those that are
/// no multiple of `granule`, give empty groups, and then 1.
void write_ends(const Groups& groups, Index rows, int granule, const TensorView& ends, const Execution& execution);

/// Groups that are not masked, with what `write_ends` made of them.
struct SafeGroups {
  Groups groups;
  TensorView ends;
};

/// Copies uint8 rows of whole 16-byte pieces. A dead row, or one that `from` lacks, is zeros.
void gather_rows(const TensorView& from, const OptionalTensor& gather, const std::optional<SafeGroups>& groups,
                 const TensorView& to, const Execution& execution);

/// Makes matmul's result from `sums`, contiguous bfloat16 [R, N], which may be `out`.
void finish_rows(const TensorView& sums, const std::optional<SafeGroups>& groups, const OptionalTensor& bias,
                 const TensorView& out, const Execution& execution);

/// Makes a weight gradient from `sums`, contiguous bfloat16 [E, M, N], for groups of `rows` in all.
void finish_weight_gradient(const TensorView& sums, const std::optional<SafeGroups>& groups, Index rows,
                            const TensorView& out, const OptionalTensor& out_pointers, bool accumulate,
                            const Execution& execution);

struct Ends {
  GroupTable groups;
  std::int32_t* ends = nullptr;  ///< Null with no bounds.

  [[nodiscard]] Index count() const { return groups.count + 1; }

  WS_HOST_DEVICE void operator()(Index index) const {
    bool valid = true;
    for (int group = 0; group < groups.count; ++group) valid &= groups.valid(group);
    if (index == groups.count || !valid) {
      ends[index] = index == groups.count && !valid ? 1 : 0;
    } else {
      const Index end = round_up(groups.bound(static_cast<int>(index)), groups.alignment);
      ends[index] = static_cast<int>(lesser<Index>(end, groups.rows));
    }
  }

  [[nodiscard]] WS_HOST_DEVICE bool poisoned() const { return ends != nullptr && ends[groups.count] != 0; }

  /// Rows after every group are the last one's, and with bad bounds all are the first one's.
  [[nodiscard]] WS_HOST_DEVICE int group_of(int row) const {
    int first = 0;
    for (int last = poisoned() ? 0 : groups.count - 1; first < last;) {
      const int middle = (first + last) / 2;
      if (ends[middle] > row) {
        last = middle;
      } else {
        first = middle + 1;
      }
    }
    return first;
  }
};

/// The threads that share a row.
inline constexpr int kLanes = 32;

struct Gathering {
  GemmCall call;  ///< From `a` to `out`.
  Ends ends;

  [[nodiscard]] Index count() const { return Index{call.groups.rows} * kLanes; }

  WS_HOST_DEVICE void operator()(Index index) const {
    using Piece = AlignedArray<std::uint32_t, 4>;
    const auto row = static_cast<int>(index / kLanes);
    const int source = row < call.groups.bound(ends.group_of(row)) ? call.source_row(row) : -1;
    for (Index byte = index % kLanes * 16; byte < call.a.columns; byte += Index{kLanes} * 16) {
      *reinterpret_cast<Piece*>(call.out.at<char>(row, byte)) =
          source < 0 ? Piece{} : *reinterpret_cast<const Piece*>(call.a.at<char>(source, byte));
    }
  }
};

template <int Width>
struct Finishing {
  GemmCall call;
  TileSchedule schedule;
  Ends ends;
  const BFloat16* sums;

  [[nodiscard]] Index count() const {
    return Index{call.sums_rows ? call.groups.count : 1} * schedule.rows * kLanes;
  }

  WS_HOST_DEVICE void operator()(Index index) const {
    const Index line = index / kLanes;
    const int group =
        call.sums_rows ? static_cast<int>(line / schedule.rows) : ends.group_of(static_cast<int>(line));
    Tile tile = schedule.first_tile(group, ends.poisoned());
    const auto m = static_cast<int>(line - (call.sums_rows ? Index{group} * schedule.rows : tile.start));
    if (m >= tile.extent || (m < tile.live && call.out.data == sums && !call.bias)) return;
    for (tile.column = static_cast<int>(index % kLanes) * Width; tile.column < call.b.columns;
         tile.column += kLanes * Width) {
      const auto piece = RowEpilogue<Width>::widened(sums + (line * call.b.columns) + tile.column);
      RowEpilogue<Width>(call, tile, m, nullptr).store_or_add(piece);
    }
  }
};

/// On the target's GPU.
template <class Pass>
void launch(const Pass& pass, const Target& target);

}  // namespace warpsmith::handover
