#pragma once

// What the backends of expert_mapping and group_count receive, and the steps that they share.

#include <algorithm>

#include "core/target.hpp"
#include "routing/ids.hpp"
#include "warpsmith/routing.hpp"

namespace warpsmith {

/// A GPU cuts the slots into at most this many chunks. The workspace holds a histogram for each.
inline Index max_chunks(Index experts) {
  return std::clamp<Index>((Index{1} << 18) / std::max<Index>(experts, 1), 1, 128);
}

/// The ids, as one run of T · K slots.
struct Slots {
  Matrix ids;
  int experts = 0;
  int* histograms = nullptr;  ///< [chunks, experts], on a GPU.

  [[nodiscard]] WS_HOST_DEVICE int count() const { return static_cast<int>(ids.size()); }
  [[nodiscard]] WS_HOST_DEVICE int token(int slot) const { return slot / static_cast<int>(ids.columns); }
  [[nodiscard]] WS_HOST_DEVICE int column(int slot) const { return slot % static_cast<int>(ids.columns); }
  [[nodiscard]] WS_HOST_DEVICE int expert(int slot) const {
    return live_or_nothing(ids.integer(token(slot), column(slot)), experts);
  }
};

struct MappingCall {
  Slots slots;
  int alignment = 1;
  int rows = 0;
  int* pos_to_expert = nullptr;
  int* pos_to_token = nullptr;
  int* pos_to_token_topk = nullptr;
  Matrix token_topk_to_pos;
  int* expert_start = nullptr;
  int* expert_end = nullptr;
  int* num_tokens_per_expert = nullptr;

  [[nodiscard]] WS_HOST_DEVICE int padded(int count) const {
    return (count + alignment - 1) / alignment * alignment;
  }

  WS_HOST_DEVICE void set_range(int expert, int start, int padded_count) const {
    expert_start[expert] = start;
    expert_end[expert] = start + padded_count;
    num_tokens_per_expert[expert] = padded_count;
  }

  /// A dead slot has kNothing for its position.
  WS_HOST_DEVICE void place(int slot, int expert, int position) const {
    token_topk_to_pos.at<int>(slots.token(slot), slots.column(slot)) = position;
    if (position >= 0 && position < rows) set_row(position, expert, slots.token(slot), slot);
  }

  /// Marks the rows first, first + step, ... below `end` as padding.
  WS_HOST_DEVICE void pad(Index first, int end, int step) const {
    for (Index row = first; row < end && row < rows; row += step) set_row(row, kNothing, kNothing, kNothing);
  }

  WS_HOST_DEVICE void set_row(Index row, int expert, int token, int slot) const {
    pos_to_expert[row] = expert;
    pos_to_token[row] = token;
    pos_to_token_topk[row] = slot;
  }
};

struct CountCall {
  Slots slots;
  Vector totals;       ///< Counts if it is int32, and fractions if it is float32.
  double divisor = 1;  ///< Of the fractions.

  WS_HOST_DEVICE void set_total(int expert, int count) const {
    if (totals.dtype == DType::kInt32) {
      totals.at<int>(expert) = count;
    } else {
      totals.at<float>(expert) = static_cast<float>(static_cast<double>(count) * slots.experts / divisor);
    }
  }
};

struct MappingKernels {
  void (*map)(const MappingCall&, const Target&);
  void (*count)(const CountCall&, const Target&);
};

extern const MappingKernels kMappingCpu;
extern const MappingKernels kMappingCuda;

}  // namespace warpsmith
