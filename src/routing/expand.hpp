#pragma once

// What the backends of expand receive.

#include "core/registry.hpp"
#include "routing/matrix.hpp"
#include "warpsmith/routing.hpp"

namespace warpsmith {

struct ExpandCall {
  Matrix x;
  Matrix positions;
  Vector pos_to_expert;
  Matrix y;
};

struct ExpandKernels {
  void (*forward)(const ExpandCall&, const Target&);
};

extern const ExpandKernels kExpandCpu;
extern const ExpandKernels kExpandCuda;

/// Calls `body(T{})` with the unsigned integer of 1, 2, 4 or 8 bytes.
template <class Body>
void with_bits_type(Index bytes, const Body& body) {
  if (bytes == 1) {
    body(std::uint8_t{});
  } else if (bytes == 2) {
    body(std::uint16_t{});
  } else if (bytes == 4) {
    body(std::uint32_t{});
  } else {
    body(std::uint64_t{});
  }
}

}  // namespace warpsmith
