#pragma once

// Host-side choices for a GEMM, from its shapes and the device's facts alone.

#include <string>

#include "gemm/gemm.hpp"

namespace warpsmith {

/// No bounds give more units than this.
Index most_units(const TileSchedule& schedule);

inline constexpr int kHopperTileRows = 128;

/// Why the Hopper kernel cannot take the call, or nothing.
std::string hopper_objection(const GemmCall& call, const DeviceInfo& device);

struct HopperPlan {
  TileSchedule schedule;
  Index blocks = 0;
  bool balances = false;  ///< Blocks take work as they come free, which is worth clearing a counter for.
};

HopperPlan plan_hopper(const GemmCall& call, const DeviceInfo& device);

}  // namespace warpsmith
