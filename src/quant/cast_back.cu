// A block of threads takes 16 lines, and a thread the same run in every fourth of them.

#include "quant/cast_back.hpp"
#include "quant/row_runs.cuh"

namespace warpsmith::quant {
namespace {

constexpr int kWarps = 4;

template <int N>
__device__ __forceinline__ void store_apart(const Matrix& y, Index line, Index step, const Floats<N>& values) {
#pragma unroll 1
  for (int i = 0; i < N && step + i < y.columns; ++i) {
    float value = values[0];
#pragma unroll
    for (int j = 1; j < N; ++j) value = i == j ? values[j] : value;
    y.set_number(line, step + i, value);
  }
}

// Runs of 8 make one packet of 16-bit results, but the Hadamard transform needs all 16 of its values.
template <Element Stored, int N>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    cast_back_kernel(const __grid_constant__ CastBackCall call, unsigned across, bool regular) {
  Encoded x = call.x;
  x.element = Stored;  // Now a constant.
  const Index first_line = (Index{blockIdx.x / across} * kRun) + warp_index();
  const Index step = ((Index{blockIdx.x % across} * kWarpSize) + lane_index()) * N;
  if (step >= x.steps) return;
  const int live = static_cast<int>(min(x.lines - first_line, Index{kRun}));
  Index scale_offset = x.scale_offset(first_line, step);
  array<CodedRun<N>, kRun / kWarps> runs;
#pragma unroll
  for (int i = 0; i < kRun; i += kWarps, scale_offset += x.four_lines_on()) {
    if (i < live) runs[i / kWarps] = CodedRun<N>::load(x, first_line + i, step, scale_offset);
  }
#pragma unroll
  for (int i = 0; i < kRun; i += kWarps) {
    if (i >= live) return;
    Floats<N> values = runs[i / kWarps].values(x, first_line + i, step);
    if constexpr (N == kHadamardSize) values = inverse_hadamard(values, x.hadamard_weights);
    if (call.transposes()) {
      store_apart<N>(call.y, first_line + i, step, values);
    } else {
      store_floats<N>(call.y, regular, first_line + i, step, x.steps, values);
    }
  }
}

template <Element Stored, int N>
void launch_cast_back(const CastBackCall& call, const Target& target) {
  const Index across = ceil_div(call.x.steps, Index{kWarpSize} * N);
  launch<cast_back_kernel<Stored, N>>(target, {across * ceil_div(call.x.lines, kRun), kWarps * kWarpSize}, call,
                                      static_cast<unsigned>(across),
                                      call.x.steps % N == 0 && call.y.splits_into(kPacketBytes));
}

void cast_back(const CastBackCall& call, const Target& target) {
  if (splits_into_patches(call)) {
    cast_back_patches(call, {}, target);
  } else if (call.x.hadamard) {
    launch_cast_back<Element::kE2M1, kHadamardSize>(call, target);
  } else {
    with_codec(call.x.element, [&]<class Codec>(Codec) { launch_cast_back<Codec::kElement, 8>(call, target); });
  }
}

void cast_back_both(const CastBackCall& first, const CastBackCall& second, const Target& target) {
  if (splits_into_patches(first) && splits_into_patches(second) && first.transposes() == second.transposes()) {
    cast_back_patches(first, second, target);
  } else {
    cast_back(first, target);
    cast_back(second, target);
  }
}

}  // namespace

const CastBackKernels kCastBackCuda{cast_back, cast_back_both};

}  // namespace warpsmith::quant
