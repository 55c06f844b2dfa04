#pragma once

// All that a backend's code needs of the registry. An op's header includes this, and only the file that defines
// its `Op` includes registry.hpp, so that a change to selection recompiles no kernel.

#include <string>

#include "core/device.hpp"

namespace warpsmith {

/// Where a backend is to run a call.
struct Target {
  DeviceInfo device;
  void* stream = nullptr;
};

}  // namespace warpsmith
