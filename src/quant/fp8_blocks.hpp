#pragma once

// The formats of Hopper's FP8 matmuls, which have kernels of their own.

#include "quant/encoded.hpp"

namespace warpsmith::quant {

inline constexpr int kWidestShift = 7;
static_assert(kWidestBlock == 1 << kWidestShift);

/// E4M3 with FP32 scales, in blocks of 128 steps by 2^line_shift lines.
inline bool has_fp8_blocks(const Encoded& e, int line_shift = 0) {
  return e.element == Element::kE4M3 && e.scaling.type == ScaleType::kFloat32 &&
         e.block.step_shift == kWidestShift && e.block.line_shift == line_shift;
}

/// Those blocks, of one line or of 128.
inline bool has_fp8_lines_or_tiles(const Encoded& e) {
  return has_fp8_blocks(e) || has_fp8_blocks(e, kWidestShift);
}

/// Whether a size or a stride is one that those kernels hold in 32 bits, also in bytes of bfloat16.
inline bool fits_32_bits(Index count) { return count >= 0 && count < Index{1} << 30; }
inline bool fits_32_bits(const Encoded& e) {
  return fits_32_bits(e.lines) && fits_32_bits(e.steps) && fits_32_bits(e.pitch);
}

/// Each block's scale follows from its own amax, by the amax or the ceil rule.
inline bool scales_by_amax(const Encoded& e) {
  return (e.scaling.rule == ScaleRule::kAmax || e.scaling.rule == ScaleRule::kCeil) &&
         e.shared.line_shift == e.block.line_shift;
}

}  // namespace warpsmith::quant
