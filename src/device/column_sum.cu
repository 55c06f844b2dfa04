#include <bit>
#include <cuda/std/array>

#include "device/column_sum.hpp"
#include "device/launch.cuh"
#include "formats/elements.hpp"

namespace warpsmith {
namespace {

constexpr int kThreads = 512;
constexpr int kMaxBands = 64;
constexpr int kRowsPerThread = 8;

// A block is `bands` bands of threads, each summing every bands-th row of the block's columns.
__global__ void __launch_bounds__(kThreads)
    column_sum_kernel(const float* partials, Index rows, Index width, int bands, Index split, Vector first_out,
                      Vector second_out) {
  __shared__ cuda::std::array<float, kThreads> sums;
  const int thread = static_cast<int>(threadIdx.x);
  const int columns = kThreads / bands;
  const int band = thread / columns;
  const Index column = (Index{blockIdx.x} * columns) + (thread % columns);

  float sum = 0.0F;
  if (column < width) {
    for (Index first = band; first < rows; first += Index{kRowsPerThread} * bands) {
      cuda::std::array<float, kRowsPerThread> values;
#pragma unroll
      for (int k = 0; k < kRowsPerThread; ++k) {
        const Index row = first + (Index{k} * bands);
        values[k] = row < rows ? partials[(row * width) + column] : 0.0F;
      }
#pragma unroll
      for (const float value : values) sum += value;
    }
  }
  for (int half = bands / 2; half > 0; half /= 2) {
    // Each step has its own slots, those of the bands that drop out, so one barrier a step is enough.
    if (band >= half && band < 2 * half) sums[thread] = sum;
    __syncthreads();
    if (band < half) sum += sums[thread + (half * columns)];
  }
  const Vector out = column < split ? first_out : second_out;
  if (band == 0 && column < width && out) store_float(out, column < split ? column : column - split, sum);
}

void launch_split(const Target& target, const float* partials, Index rows, Index width, Index split,
                  const Vector& first, const Vector& second) {
  const auto wanted = static_cast<unsigned>(std::clamp<Index>(ceil_div(rows, kRowsPerThread), 1, kMaxBands));
  const auto bands = static_cast<int>(std::bit_ceil(wanted));
  launch<column_sum_kernel>(target, {ceil_div(width, kThreads / bands), kThreads}, partials, rows, width, bands,
                            split, first, second);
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
