#pragma once

// What the Hopper kernel is given, and the geometry that its parts agree on.

#include "device/sm90/tensor_map.cuh"
#include "gemm/plan.hpp"

namespace warpsmith::sm90 {

/// An operand's stage is made of panels: 64 swizzled lines of 128 bytes.
inline constexpr int kPanelBytes = kPanel * 128;
inline constexpr int kPanelsOfA = kHopperTileRows / kPanel;

/// Each multiplying warp holds this many rows of the tile, and all its columns.
inline constexpr int kWarpRows = 16;
inline constexpr int kMultiplyingWarps = kHopperTileRows / kWarpRows;

/// A warp's results leave in pieces of this many bytes a row.
inline constexpr int kPieceRowBytes = 256;

struct Arguments {
  CUtensorMap a;
  CUtensorMap b;
  CUtensorMap out;
  GemmCall call;
  TileSchedule schedule;
  int* counter = nullptr;
  const CUtensorMap* discrete_outs = nullptr;
  bool transposes_out = false;
};

/// The arguments for a plan that has blocks. Starts whatever must come before its kernel.
Arguments prepare_arguments(const GemmCall& call, const HopperPlan& plan, const Target& target);

/// Launches the kernel that suits the call, for operands of type T.
template <class T>
void launch_gemm(const Arguments& arguments, Index blocks, const Target& target);

void launch_exponentials(const Arguments& arguments, Index blocks, const Target& target);

}  // namespace warpsmith::sm90
