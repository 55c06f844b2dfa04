#pragma once

// The kernels of a cast on a GPU. Each reads any source, unless it says otherwise.

#include "quant/cast.hpp"

namespace warpsmith::quant {

/// One output in blocks of 1 x G, straight from registers if a SwiGLU or a decoding puts them there.
void cast_row_blocks(const CastCall& call, const Target& target);

/// One output with a scale for each whole row.
void cast_whole_rows(const CastCall& call, const Target& target);

/// E4M3 in blocks of 128 or of 128 x 128, from the sources that `casts_fp8_lines` accepts.
void cast_fp8_lines(const CastCall& call, const Target& target);
[[nodiscard]] bool casts_fp8_lines(const CastCall& call);

/// Any other blocks, for one output or two, through tiles in shared memory.
void cast_tiles(const CastCall& call, const Target& target);
/// The same for NVFP4, after a pass that finds each amax if the call asks for that.
void cast_two_level_tiles(const CastCall& call, const Target& target);

}  // namespace warpsmith::quant
