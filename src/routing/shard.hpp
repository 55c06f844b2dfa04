#pragma once

#include "routing/ids.hpp"
#include "warpsmith/routing.hpp"

namespace warpsmith {

/// The experts that one tensor-parallel rank keeps: a checked Sharding.
struct Shard {
  int experts = 0;
  int experts_per_rank = 0;
  int tp_rank = 0;
  int tp_size = 1;

  /// The expert's number among those that are kept, or kNothing.
  [[nodiscard]] WS_HOST_DEVICE int renumber(Index id) const {
    const int expert = live_or_nothing(id, experts);
    if (expert == kNothing || tp_size == 1) return expert;
    const int owner = expert / experts_per_rank;
    return owner % tp_size == tp_rank ? (owner / tp_size * experts_per_rank) + (expert % experts_per_rank)
                                      : kNothing;
  }
};

}  // namespace warpsmith
