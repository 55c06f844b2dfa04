#pragma once

#include <gmock/gmock.h>

#include <string>

#include "core/device.hpp"
#include "warpsmith/error.hpp"

namespace warpsmith {

/// A made-up card.
inline DeviceInfo card(int compute_capability, int sm_count = 132, int shared_kib = 228) {
  DeviceInfo info{.device = {DeviceType::kCuda, 0},
                  .compute_capability = compute_capability,
                  .sm_count = 132,
                  .shared_bytes_per_sm = shared_kib * 1024};
  if (compute_capability == 90) info.cluster_capacity = {66, 32, 15, 7};
  return with_sm_cap(info, sm_count);
}

/// Matches a callable that throws an Error whose message has `text` in it.
inline auto fails_with(const std::string& text) { return testing::ThrowsMessage<Error>(testing::HasSubstr(text)); }

}  // namespace warpsmith
