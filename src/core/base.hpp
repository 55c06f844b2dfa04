#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <type_traits>

#include "warpsmith/error.hpp"

#ifdef __CUDACC__
#define WS_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define WS_HOST_DEVICE inline
#endif

/// Before a WS_HOST_DEVICE template that calls what it is given, which may be host code or device code.
#ifdef __NVCC__
#define WS_CALLS_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define WS_CALLS_EITHER_SIDE
#endif

namespace warpsmith {

/// Every count, index and offset that can grow with a tensor.
using Index = std::int64_t;

WS_HOST_DEVICE constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
WS_HOST_DEVICE constexpr Index round_up(Index value, Index step) { return ceil_div(value, step) * step; }

// std::min and std::max cannot be called from device code.
template <class T>
WS_HOST_DEVICE constexpr T lesser(T a, std::type_identity_t<T> b) {
  return a < b ? a : b;
}
template <class T>
WS_HOST_DEVICE constexpr T greater(T a, std::type_identity_t<T> b) {
  return a > b ? a : b;
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(ErrorKind kind, const Parts&... parts) {
  throw Error(kind, concat(parts...));
}

}  // namespace warpsmith
