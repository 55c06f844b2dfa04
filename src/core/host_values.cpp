#include "core/host_values.hpp"

#include <algorithm>

#include "core/device.hpp"
#include "core/environment.hpp"

namespace warpsmith {

bool checks_values(Device device) { return device.type == DeviceType::kCpu || environment_flag("WARPSMITH_DEBUG"); }

HostValues::HostValues(const Vector& values, Index count, Device device, void* stream, Index repeats,
                       Index repeat_stride)
    : values_(values) {
  if (device.type == DeviceType::kCpu || count == 0 || repeats == 0) return;
  const Index bytes = size_of(values.dtype);
  const Index along = (count - 1) * values.stride;
  const Index across = (repeats - 1) * repeat_stride;
  const auto [lowest, highest] = std::minmax({Index{0}, along, across, along + across});
  copy_.resize((highest - lowest + 1) * bytes);
  const DeviceGuard guard(device);
  gpu::copy_to_host(copy_.data(), static_cast<char*>(values.data) + (lowest * bytes), copy_.size(), stream);
  values_.data = copy_.data() - (lowest * bytes);
}

}  // namespace warpsmith
