#pragma once

#include "device/tile_schedule.hpp"
#include "device/warp.cuh"

namespace warpsmith {

/// Finds the tiles of units from the bounds on the device. A whole warp calls it, with a lane for each of 32
/// groups at a time.
class TileCursor {
 public:
  __device__ __forceinline__ explicit TileCursor(const TileSchedule& schedule) : schedule_(schedule) {
    bool valid = true;
    for (int group = lane_index(); group < schedule.groups.count; group += 32)
      valid &= schedule.groups.valid(group);
    poisoned_ = __all_sync(kWholeWarp, static_cast<int>(valid)) == 0;
  }

  /// `unit` is the same in all lanes, and no less than in the call before.
  __device__ __forceinline__ Tile find(int unit, int rank) {
    while (unit >= from_lane(end_, 31)) {
      if (base_ + 32 >= schedule_.group_count()) return {};
      advance();
    }
    const int owner = __popc(__ballot_sync(kWholeWarp, static_cast<int>(end_ <= unit)));
    const Tile first = schedule_.first_tile(base_ + owner, poisoned_);
    return schedule_.tile(first, unit - (from_lane(end_, owner) - schedule_.units(first.extent)), rank);
  }

 private:
  __device__ __forceinline__ static int from_lane(int value, int lane) {
    return __shfl_sync(kWholeWarp, value, lane);
  }

  __device__ __forceinline__ void advance() {
    base_ += 32;
    const int group = base_ + lane_index();
    int units = 0;
    if (group < schedule_.group_count()) units = schedule_.units(schedule_.first_tile(group, poisoned_).extent);
    units = warp_prefix_sum(units);
    end_ = from_lane(end_, 31) + units;
  }

  const TileSchedule& schedule_;
  bool poisoned_;
  int base_ = -32;  ///< Lane 0's group.
  int end_ = 0;     ///< The units up to the end of this lane's group.
};

}  // namespace warpsmith
