#pragma once

// Which calls suit FP8 tensor cores, and how such a kernel sees their operands.

#include "gemm/scaled/call.hpp"

namespace warpsmith::scaled {

/// The length of the sums that share a scale.
inline constexpr int kFp8Depth = 128;

/// Where the FP32 scales of an operand's lines are, each line running along the sums. Offsets count floats.
struct Fp8Scales {
  float* data = nullptr;
  unsigned line_stride = 0;
  unsigned block_stride = 0;
  int line_shift = 0;
  // How far each group's matrix is from the one before.
  int group_lines = 0;
  int group_blocks = 0;

  [[nodiscard]] WS_HOST_DEVICE unsigned offset(int line, int block, int group = 0) const {
    return (((line + (group * group_lines)) >> line_shift) * line_stride) +
           ((block + (group * group_blocks)) * block_stride);
  }
};

/// A result in blocks of 1 x kFp8Depth.
struct Fp8Result {
  std::uint8_t* codes = nullptr;
  Index pitch = 0;
  Fp8Scales scales;
  Scaling scaling;
};

struct Fp8Plan {
  Fp8Scales a;
  Fp8Scales b;
  bool scales_columns = false;  ///< Otherwise the columns of each panel share their scales.
  /// The casts that the kernel makes itself, if it can make them all.
  Fp8Result y;
  Fp8Result preactivation;
};

/// Why the operands and the epilogue do not suit, or nothing.
std::string fp8_objection(const Call& call);

/// For a call that suits.
Fp8Plan plan_fp8(const Call& call);

/// Whether the sums run down the rows of each operand's values.
inline bool sums_down_a(const Call& call) { return call.gemm.sums_rows; }
inline bool sums_down_b(const Call& call) { return !call.transposes_b; }

}  // namespace warpsmith::scaled
