#include <bit>
#include <cuda/std/array>

#include "device/column_sum.hpp"
#include "device/launch.cuh"
#include "device/overlap.cuh"
#include "device/packet.cuh"

namespace warpsmith {
namespace {

constexpr int kThreads = 512;
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ / 100 == 9 || __CUDA_ARCH__ / 100 == 10
constexpr int kThreadsPerSm = 2048;
#else
constexpr int kThreadsPerSm = 1536;
#endif
constexpr int kMaxBands = 64;
constexpr int kRowsPerThread = 8;
// From here on a thread takes a packet of columns, so that the grid is one wave.
constexpr Index kWideColumns = 8192;

template <int Lanes>
__device__ __forceinline__ Floats<Lanes> load_columns(const float* first) {
  if constexpr (Lanes == 1) {
    return {*first};
  } else {
    return Packet<float, Lanes>::load(first).floats();
  }
}

template <int Lanes>
__device__ __forceinline__ Floats<Lanes> band_sum(const float* columns, Index rows, Index width, int band,
                                                  int bands) {
  Floats<Lanes> sum{};
  for (Index first = band; first < rows; first += Index{kRowsPerThread} * bands) {
    cuda::std::array<Floats<Lanes>, kRowsPerThread> values;
#pragma unroll
    for (int k = 0; k < kRowsPerThread; ++k) {
      const Index row = first + (Index{k} * bands);
      values[k] = row < rows ? load_columns<Lanes>(columns + (row * width)) : Floats<Lanes>{};
    }
#pragma unroll
    for (const Floats<Lanes>& value : values) add_to(sum, value);
  }
  return sum;
}

// A block is `bands` bands of threads, each summing every bands-th row of the block's columns.
template <int Lanes>
__global__ void __launch_bounds__(kThreads, Lanes == 1 ? kThreadsPerSm / kThreads : 2)
    column_sum_kernel(const float* partials, Index rows, Index width, int bands, Index split, Vector first_out,
                      Vector second_out) {
  __shared__ cuda::std::array<Floats<Lanes>, kThreads> sums;
  const int thread = static_cast<int>(threadIdx.x);
  const int band_threads = kThreads / bands;
  const int band = thread / band_threads;
  const Index column = ((Index{blockIdx.x} * band_threads) + (thread % band_threads)) * Lanes;

  await_last_kernel();
  Floats<Lanes> sum =
      column < width ? band_sum<Lanes>(partials + column, rows, width, band, bands) : Floats<Lanes>{};
  for (int half = bands / 2; half > 0; half /= 2) {
    // Each step has its own slots, those of the bands that drop out, so one barrier a step is enough.
    if (band >= half && band < 2 * half) sums[thread] = sum;
    __syncthreads();
    if (band < half) add_to(sum, sums[thread + (half * band_threads)]);
  }
  if (band > 0 || column >= width) return;
#pragma unroll
  for (int lane = 0; lane < Lanes; ++lane) {
    const Index own = column + lane;
    const Vector out = own < split ? first_out : second_out;
    if (out) store_float(out, own < split ? own : own - split, sum[lane]);
  }
}

void launch_split(const Target& target, const float* partials, Index rows, Index width, Index split,
                  const Vector& first, const Vector& second) {
  const auto wanted = static_cast<unsigned>(std::clamp<Index>(ceil_div(rows, kRowsPerThread), 1, kMaxBands));
  const auto bands = static_cast<int>(std::bit_ceil(wanted));
  const auto run = [&]<int Lanes>() {
    const LaunchShape shape{.blocks = ceil_div(width, Index{kThreads} / bands * Lanes),
                            .threads = kThreads,
                            .overlaps = can_overlap(target.device)};
    launch<column_sum_kernel<Lanes>>(target, shape, partials, rows, width, bands, split, first, second);
  };
  constexpr int kLanes = kLanesOf<float>;
  const bool in_packets = width % kLanes == 0 && reinterpret_cast<std::uintptr_t>(partials) % kPacketBytes == 0;
  if (in_packets && width >= kWideColumns) {
    run.operator()<kLanes>();
  } else {
    run.operator()<1>();
  }
}

}  // namespace

void launch_column_sum(const Target& target, const float* partials, Index rows, Index width, const Vector& out) {
  launch_split(target, partials, rows, width, width, out, {});
}

void launch_column_sums(const Target& target, const float* partials, Index rows, Index width, const Vector& first,
                        const Vector& second) {
  launch_split(target, partials, rows, 2 * width, width, first, second);
}

}  // namespace warpsmith
