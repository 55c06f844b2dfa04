#pragma once

#include "formats/matrix.hpp"

namespace warpsmith {

/// The id of a dead slot, and the content of a row of the mapping that no slot has.
inline constexpr int kNothing = -1;

/// Every sum of routing weights starts from this, so that a row of zeros divides to zeros.
inline constexpr float kWeightSumFloor = 1e-20F;

/// `id` if it names one of `experts`, and otherwise kNothing.
WS_HOST_DEVICE int live_or_nothing(Index id, Index experts) {
  return id >= 0 && id < experts ? static_cast<int>(id) : kNothing;
}

}  // namespace warpsmith
