#pragma once

// What the kernels share in which each thread has a run of a row in its registers.

#include "device/launch.cuh"
#include "device/packet.cuh"
#include "device/warp.cuh"
#include "formats/matrix.hpp"
#include "quant/amax.cuh"
#include "quant/encode_run.hpp"

namespace warpsmith::quant {

/// The threads, up to `most`, that take a row of `runs` in the fewest rounds and with the fewest idle.
inline int threads_for_row(Index runs, int most) {
  const Index rounds = std::max<Index>(ceil_div(runs, most), 1);
  return static_cast<int>(round_up(std::max<Index>(ceil_div(runs, rounds), 1), kWarpSize));
}

/// Casts to blocks of 1 x G, whose runs are in neighbouring lanes. The whole warp calls it, with zeros where a
/// run is not `live`.
template <int N>
__device__ __forceinline__ void cast_in_lanes(const Encoded& out, bool given, const Floats<N>& values, Index line,
                                              Index step, Index scale_offset, bool live) {
  const int lanes = (1 << out.block.step_shift) / N;
  unsigned amax = amax_of(Packet<float, N>::rounded(values), out.nan_spoils_block());
#pragma unroll
  for (int distance = 1; distance < kWidestBlock / N; distance *= 2) {
    if (distance < lanes) amax = max(amax, __shfl_xor_sync(kWholeWarp, amax, distance));
  }
  if (!live) return;
  const float multiplier =
      out.settle(out.scaling, given, float_of(amax), scale_offset, (threadIdx.x & (lanes - 1)) == 0);
  if (out.data != nullptr) store_run<N>(out, line, step, values, multiplier);
}

/// Rounds and writes values to a row of an output, as far as column `end`. `regular` promises a whole, aligned run.
template <int N>
__device__ __forceinline__ void store_floats(const Matrix& y, bool regular, Index row, Index column, Index end,
                                             Floats<N> values) {
  bool stored = false;
  with_float_type(y.dtype, [&]<class T>(T) {
    T* first = static_cast<T*>(y.data) + (row * y.row_stride) + column;
    stored = regular || (column + N <= end && is_packet_aligned(first));
    if (stored) *reinterpret_cast<Packet<T, N>*>(first) = Packet<T, N>::rounded(values);
  });
  if (stored) return;
#pragma unroll 1
  for (int i = 0; i < N && column + i < end; ++i) {
    y.set_number(row, column + i, values[0]);
#pragma unroll
    for (int j = 0; j + 1 < N; ++j) values[j] = values[j + 1];
  }
}

}  // namespace warpsmith::quant
