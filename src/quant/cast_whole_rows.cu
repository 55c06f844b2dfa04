// A block of threads for each row. It holds the start of the row in registers while it finds the amax, and reads
// any more a second time.

#include "quant/cast_kernels.hpp"
#include "quant/readers.cuh"
#include "quant/row_runs.cuh"

namespace warpsmith::quant {
namespace {

constexpr int kMostThreads = 1024;

// A run of E5M6 is 24 bytes, so lanes that each stored their own would write every sector in three parts. Four
// lanes have three sectors between them, and after one exchange they write those whole.
__device__ __forceinline__ void store_by_sectors(std::uint8_t* first, const Words<6>& w) {
  const int place = lane_index() % 4;
  const unsigned low = __shfl_xor_sync(kWholeWarp, place == 0 ? w[4] : w[0], 1);
  const unsigned high = __shfl_xor_sync(kWholeWarp, place == 0 ? w[5] : w[1], 1);
  const uint4 front{w[0], w[1], w[2], w[3]};
  const uint4 back{w[2], w[3], w[4], w[5]};
  const uint4 outer = place == 0 ? front : back;
  const uint4 inner = place == 1 ? uint4{low, high, w[0], w[1]} : uint4{w[4], w[5], low, high};
  const bool is_inner = place == 1 || place == 2;
  auto* chunks = reinterpret_cast<uint4*>(first - (sizeof(w) * place));
  chunks[place < 2 ? place : place + 2] = is_inner ? inner : outer;
  if (is_inner) chunks[place + 1] = place == 1 ? back : front;
}

// The whole warp calls it.
__device__ __forceinline__ void store_scaled(const Encoded& out, Index line, Index step, Floats<kRun> scaled) {
  scaled = padded<kRun>(out, step, scaled);
  with_codec(out.element, [&]<class Codec>(Codec codec) {
    const auto bytes = run_bytes<kRun>(codec, out, line, step);
    const auto words = Codec::template encode<kRun>(scaled);
    if constexpr (std::is_same_v<Codec, E5M6Codec>) {
      if (__all_sync(kWholeWarp, bytes.whole_on(lane_index() == 0 ? kPacketBytes : 1)) != 0) {
        return store_by_sectors(bytes.first(), words);
      }
    }
    if (step < out.steps) bytes.store(words);
  });
}

template <class Reader>
__global__ void __launch_bounds__(kMostThreads) whole_rows_kernel(const __grid_constant__ CastCall call) {
  constexpr int kHeld = PendingRun<Reader>::kBatch;
  if (call.skip.raised()) return;
  const Source& source = call.source;
  const Encoded& out = call.first;
  const Index line = blockIdx.x;
  const SourceRow row = source.row(line);
  const auto column_in = [](Index round) { return ((round * blockDim.x) + threadIdx.x) * kRun; };
  const auto has_round = [&](Index round) { return round * blockDim.x * kRun < source.columns; };
  const auto read = [&](Index round, ClampCounts& counts) {
    PendingRun<Reader> run;
    run.load(source, row, column_in(round));
    return run.values(source, column_in(round), counts);
  };

  array<PendingRun<Reader>, kHeld> runs;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) runs[i].load(source, row, column_in(i));
  ClampCounts counts;
  unsigned amax = 0;
  for (Index round = kHeld; has_round(round); ++round) {
    amax = max(amax, amax_of<kRun>(read(round, counts), out.nan_spoils_block()));
  }
  array<Floats<kRun>, kHeld> held;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    held[i] = runs[i].values(source, column_in(i), counts);
    amax = max(amax, amax_of<kRun>(held[i], out.nan_spoils_block()));
  }
  add_clamp_counts<Reader>(source, counts);
  amax = block_reduce(amax, [](unsigned value) { return __reduce_max_sync(kWholeWarp, value); });
  const float multiplier =
      out.settle(out.scaling, call.given_scales, float_of(amax), out.scale_offset(line, 0), threadIdx.x == 0);
  if (out.data == nullptr) return;

#pragma unroll
  for (int i = 0; i < kHeld; ++i) store_scaled(out, line, column_in(i), multiplied<kRun>(out, held[i], multiplier));
  for (Index round = kHeld; has_round(round); ++round) {
    store_scaled(out, line, column_in(round), multiplied<kRun>(out, read(round, counts), multiplier));
  }
}

}  // namespace

void cast_whole_rows(const CastCall& call, const Target& target) {
  with_reader(call.source, [&]<class Reader>(const Reader&) {
    const Index batches = ceil_div(call.source.columns, Index{kRun} * PendingRun<Reader>::kBatch);
    launch<whole_rows_kernel<Reader>>(target, {call.source.rows, threads_for_row(batches, kMostThreads)}, call);
  });
}

}  // namespace warpsmith::quant
