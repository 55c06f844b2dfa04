#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <string>
#include <vector>

#include "core/device.hpp"
#include "warpsmith/error.hpp"

namespace warpsmith {

/// A made-up card.
inline DeviceInfo card(int compute_capability, int sm_count = 132, int shared_kib = 228) {
  DeviceInfo info{.device = {DeviceType::kCuda, 0},
                  .compute_capability = compute_capability,
                  .sm_count = std::max(sm_count, 132),
                  .shared_bytes_per_sm = shared_kib * 1024};
  if (compute_capability == 90) info.cluster_capacity = {66, 32, 15, 7};
  return with_sm_cap(info, sm_count);
}

/// Other generations, with their shared memory: an A100, an RTX 3060, an L4, a B200 and an RTX 5090.
inline std::vector<DeviceInfo> other_cards() {
  return {card(80, 108, 164), card(86, 28, 100), card(89, 58, 100), card(100, 148), card(120, 170, 100)};
}

/// Matches a callable that throws an Error whose message has `text` in it.
inline auto fails_with(const std::string& text) { return testing::ThrowsMessage<Error>(testing::HasSubstr(text)); }

}  // namespace warpsmith
