#pragma once

#include "core/base.hpp"
#include "formats/array.hpp"

namespace warpsmith {

/// One draw of Philox4x32-10, whose 128-bit counter has `offset` in its low half and `subsequence` in its high.
WS_HOST_DEVICE Words<4> philox_draw(std::uint64_t key, std::uint64_t subsequence, std::uint64_t offset) {
  const auto low = [](std::uint64_t value) { return static_cast<std::uint32_t>(value); };
  const auto high = [](std::uint64_t value) { return static_cast<std::uint32_t>(value >> 32U); };
  Words<4> words{low(offset), high(offset), low(subsequence), high(subsequence)};
#pragma unroll
  for (std::uint32_t round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53U} * words[0];
    const std::uint64_t second = std::uint64_t{0xCD9E8D57U} * words[2];
    words = {high(second) ^ words[1] ^ (low(key) + (round * 0x9E3779B9U)), low(second),
             high(first) ^ words[3] ^ (high(key) + (round * 0xBB67AE85U)), low(first)};
  }
  return words;
}

}  // namespace warpsmith
