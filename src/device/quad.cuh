#pragma once

// The four lanes that share a row of an MMA accumulator.

#include "device/warp.cuh"
#include "formats/array.hpp"

namespace warpsmith {

/// Word j of the quad's lane i trades places with word i of its lane j. That turns each lane's pairs of 16-bit
/// columns into a run of 16 bytes, and back.
__device__ __forceinline__ void transpose_in_quad(Words<4>& words) {
  const auto exchange = [](std::uint32_t& low, std::uint32_t& high, int lane_bit) {
    const bool upper = (lane_index() & lane_bit) != 0;
    const std::uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? low : high, lane_bit);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  exchange(words[0], words[1], 1);
  exchange(words[2], words[3], 1);
  exchange(words[0], words[2], 2);
  exchange(words[1], words[3], 2);
}

}  // namespace warpsmith
