#include "device/copy.hpp"

#include <algorithm>

#include "core/registry.hpp"

namespace warpsmith {

void copy_bytes(std::span<const ByteCopy> copies, Device device, [[maybe_unused]] const Execution& execution) {
  if (device.type == DeviceType::kCpu) {
    for (const auto& [from, to, bytes] : copies) std::copy_n(from, bytes, to);
    return;
  }
  const DeviceGuard guard(device);
  WS_IF_CUDA(launch_copies(copies, {device_info(device), execution.stream}));
}

}  // namespace warpsmith
