#pragma once

// Short arrays that host and device code can both keep in registers. They are different types under nvcc and
// the host compiler, so none may be a member of a struct that passes between the two.

#include <array>
#include <cstdint>

#ifdef __CUDACC__
#include <cuda/std/array>
#endif

namespace warpsmith {

#ifdef __CUDACC__
using cuda::std::array;
#else
using std::array;
#endif

template <int Count>
using Floats = array<float, Count>;

template <int Count>
using Words = array<std::uint32_t, Count>;

}  // namespace warpsmith
