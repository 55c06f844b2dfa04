#pragma once

#include <cuda_runtime.h>

#include "core/base.hpp"

namespace warpsmith {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Or the next call would report this failure as its own.
  fail(ErrorKind::kDevice, "CUDA failed to ", action, ": ", cudaGetErrorString(status));
}

}  // namespace warpsmith
