#pragma once

// What the backends of expand receive.

#include "core/target.hpp"
#include "routing/ids.hpp"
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

}  // namespace warpsmith
