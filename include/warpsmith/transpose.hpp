#pragma once

#include "warpsmith/backend.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

struct Transpose {
  TensorView x;  ///< [M, N] or [B, M, N], of any dtype but kOther.
  TensorView y;  ///< Output, [N, M] or [B, N, M] of x's dtype. Shares no memory with x.
};

/// Copies the bits of each element to its place in the transposed matrix.
void transpose(const Transpose& tensors, const Execution& execution = {});

}  // namespace warpsmith
