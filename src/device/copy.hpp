#pragma once

#include <cstddef>
#include <span>

#include "core/base.hpp"
#include "core/target.hpp"
#include "warpsmith/backend.hpp"

namespace warpsmith {

struct ByteCopy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  Index bytes = 0;
};

/// Copies within one device, with a launch for every 64. No destination may overlap a source or another
/// destination.
void copy_bytes(std::span<const ByteCopy> copies, Device device, const Execution& execution);

void launch_copies(std::span<const ByteCopy> copies, const Target& target);

}  // namespace warpsmith
