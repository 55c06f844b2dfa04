// Decodes to bfloat16 with a patch of 8 lines in each thread. A patch is transposed in registers, and needs few
// scales whichever way the blocks run.

#include "device/cache_hints.cuh"
#include "device/launch.cuh"
#include "device/packet.cuh"
#include "device/warp.cuh"
#include "quant/cast_back.hpp"

namespace warpsmith::quant {
namespace {

constexpr int kThreads = 128;
constexpr int kSide = 8;

/// A block's patches. Neighbouring lanes write neighbouring packets, at least a cache line of them.
template <bool Transposes>
struct Arrangement {
  static constexpr int kSteps = Transposes ? kRun : kSide;
  static constexpr int kInRow = Transposes ? 8 : kWarpSize;  ///< Along a row of y's memory.
  static constexpr int kDown = Transposes ? kInRow : kThreads / kInRow;
  static constexpr int kAlong = kThreads / kDown;
};

struct Job {
  CastBackCall call;
  unsigned in_row = 0;  ///< The blocks along a row of y's memory.
  Index blocks = 0;
};

template <class Codec, int Steps>
class Patch {
 public:
  __device__ __forceinline__ Patch(const Encoded& x, Index line, Index step)
      : lines_(static_cast<int>(min(x.lines - line, Index{kSide}))),
        steps_(static_cast<int>(min(x.steps - step, Index{Steps}))) {
    auto bytes = run_bytes<Steps>(Codec{}, x, line, step);
#pragma unroll
    for (int i = 0; i < kSide; ++i, bytes.advance(x.pitch)) {
      if (i < lines_) codes_[i] = bytes.load();
    }
    by_line_.fill(1.0F);
    by_step_.fill(1.0F);
    const Index corner = x.scale_offset(line, step);
    if (x.block.step_shift == 0) {
      by_step_ = scales<Steps>(x, corner, x.grid.columns, steps_, true);
    } else {
      by_line_ = scales<kSide>(x, corner, x.grid.rows, lines_, x.block.line_shift == 0);
    }
  }

  __device__ __forceinline__ void store_lines(BFloat16* to, Index pitch) const {
#pragma unroll
    for (int i = 0; i < kSide; ++i, to += pitch) {
      if (i < lines_) store(to, [&](int j) { return value(i, j); });
    }
  }

  __device__ __forceinline__ void store_steps(BFloat16* to, Index pitch) const {
#pragma unroll
    for (int j = 0; j < Steps; ++j, to += pitch) {
      if (j < steps_) store(to, [&](int i) { return value(i, j); });
    }
  }

 private:
  template <int Count>
  static __device__ __forceinline__ Floats<Count> scales(const Encoded& x, Index corner, const GridAxis& axis,
                                                         int live, bool differ) {
    const auto* first = static_cast<const std::uint8_t*>(x.scales) + corner;
    const Index one_on = differ ? axis.stride : 0;
    const Index four_on = differ ? axis.offset(4) : 0;
    array<std::uint8_t, Count> stored{};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i < live) stored[i] = first[(i / 4 * four_on) + (i % 4 * one_on)];
    }
    Floats<Count> values;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      values[i] =
          x.scaling.type == ScaleType::kE8M0 ? to_float(Float8E8M0{stored[i]}) : to_float(Float8E4M3{stored[i]});
    }
    return values;
  }

  [[nodiscard]] __device__ __forceinline__ float value(int i, int j) const {
    return Codec::template decode<Steps>(codes_[i])[j] * by_line_[i] * by_step_[j];
  }

  template <class ValueAt>
  static __device__ __forceinline__ void store(BFloat16* to, const ValueAt& value_at) {
    const auto packet = Packet<BFloat16, kSide>::from_words(
        [&](int word) { return pack<BFloat16>(value_at(2 * word), value_at((2 * word) + 1)); });
    store_streaming(reinterpret_cast<uint4*>(to), packet.chunks[0]);
  }

  int lines_;
  int steps_;
  array<CodeWords<Codec, Steps>, kSide> codes_{};
  Floats<kSide> by_line_;  ///< These or those by step are all 1.
  Floats<Steps> by_step_;
};

template <class Codec, bool Transposes>
__device__ __forceinline__ void decode_block(const Job& job, unsigned block) {
  using Patches = Arrangement<Transposes>;
  const auto& [x, y] = job.call;
  const Index inner = (Index{block % job.in_row} * Patches::kInRow) + (threadIdx.x % Patches::kInRow);
  const Index outer = (Index{block / job.in_row} * (kThreads / Patches::kInRow)) + (threadIdx.x / Patches::kInRow);
  const Index line = (Transposes ? inner : outer) * kSide;
  const Index step = (Transposes ? outer : inner) * Patches::kSteps;
  if (line >= x.lines || step >= x.steps) return;
  const Patch<Codec, Patches::kSteps> patch(x, line, step);
  if constexpr (Transposes) {
    patch.store_steps(&y.at<BFloat16>(line, step), y.column_stride);
  } else {
    patch.store_lines(&y.at<BFloat16>(line, step), y.row_stride);
  }
}

template <bool Transposes>
__global__ void __launch_bounds__(kThreads) patch_kernel(const __grid_constant__ array<Job, 2> jobs) {
  const bool second = blockIdx.x >= jobs[0].blocks;
  const Job& job = jobs[second ? 1 : 0];
  with_codec(job.call.x.element, [&]<class Codec>(Codec) {
    if constexpr (Codec::kElement != Element::kE5M6)
      decode_block<Codec, Transposes>(job, blockIdx.x - (second ? jobs[0].blocks : 0));
  });
}

template <bool Transposes>
void launch_patches(const CastBackCall& first, const CastBackCall& second, const Target& target) {
  using Patches = Arrangement<Transposes>;
  const auto job_of = [](const CastBackCall& call) {
    const Index down = ceil_div(call.x.lines, Index{kSide} * Patches::kDown);
    const Index along = ceil_div(call.x.steps, Index{Patches::kSteps} * Patches::kAlong);
    return Job{call, static_cast<unsigned>(Transposes ? down : along), down * along};
  };
  const array<Job, 2> jobs{job_of(first), job_of(second)};
  launch<patch_kernel<Transposes>>(target, {jobs[0].blocks + jobs[1].blocks, kThreads}, jobs);
}

}  // namespace

bool splits_into_patches(const CastBackCall& call) {
  const auto& [x, y] = call;
  const Matrix rows = call.transposes() ? y.transposed() : y;
  return y.dtype == DType::kBFloat16 && rows.splits_into(kPacketBytes) && x.element != Element::kE5M6 &&
         x.scaling.type != ScaleType::kFloat32 && !x.two_level() && !x.hadamard;
}

void cast_back_patches(const CastBackCall& first, const CastBackCall& second, const Target& target) {
  (first.transposes() ? launch_patches<true> : launch_patches<false>)(first, second, target);
}

}  // namespace warpsmith::quant
