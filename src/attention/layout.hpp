#pragma once

#include "warpsmith/tensor.hpp"

namespace warpsmith::attention {

/// Whether the Hopper kernels can load `heads`, [B, T, H, d], as they lie.
bool suits_tma(const TensorView& heads);

}  // namespace warpsmith::attention
