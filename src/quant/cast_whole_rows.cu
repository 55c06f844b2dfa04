// A block of threads for each row. Each keeps its runs in shared memory while the amax is found. What does not fit
// there is read a second time.

#include "quant/cast_kernels.hpp"
#include "quant/readers.cuh"
#include "quant/row_runs.cuh"

namespace warpsmith::quant {
namespace {

constexpr int kMostThreads = 512;
constexpr int kMostSharedBytes = 96 * 1024;  // Every card has this for a block.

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
template <class Codec>
__device__ __forceinline__ void store_in_warp(Codec codec, const Encoded& out, Index line, Index step,
                                              const Floats<kRun>& values, float multiplier) {
  const auto bytes = run_bytes<kRun>(codec, out, line, step);
  const auto words = encode_run<kRun>(codec, out, step, values, multiplier);
  if constexpr (std::is_same_v<Codec, E5M6Codec>) {
    if (__all_sync(kWholeWarp, bytes.whole_on(lane_index() == 0 ? kPacketBytes : 1)) != 0)
      return store_by_sectors(bytes.first(), words);
  }
  if (step < out.steps) bytes.store(words);
}

template <class Reader>
using Kept = Packet<typename Reader::Exact, kRun>;

template <class Reader>
__global__ void __launch_bounds__(kMostThreads, 2)
    whole_rows_kernel(const __grid_constant__ CastCall call, unsigned kept_runs) {
  extern __shared__ uint4 kept_chunks[];  // NOLINT(modernize-avoid-c-arrays)
  constexpr int kBatch = PendingRun<Reader>::kBatch;
  if (call.skip.raised()) return;
  const Source& source = call.source;
  const Encoded& out = call.first;
  const Index line = blockIdx.x;
  const SourceRow row = source.row(line);
  const Index end = round_up(ceil_div(source.columns, kRun), kWarpSize);  // A warp's lanes stay together.
  const auto chunk = [&](Index run, int part) -> uint4& {
    return kept_chunks[(part * kept_runs) + static_cast<unsigned>(run)];
  };

  const Index threads = blockDim.x;
  ClampCounts counts;
  unsigned amax = 0;
#pragma unroll 1
  for (Index first = threadIdx.x; first < end; first += kBatch * threads) {
    array<PendingRun<Reader>, kBatch> pending;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) pending[i].load(source, row, (first + (i * threads)) * kRun);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Index run = first + (i * threads);
      if (run >= end) break;
      const auto packet = pending[i].template packet<typename Reader::Exact>(source, run * kRun, counts);
      amax = max(amax, amax_of(packet, out.nan_spoils_block()));
#pragma unroll
      for (int part = 0; part < packet.kChunks && run < kept_runs; ++part) chunk(run, part) = packet.chunks[part];
    }
  }
  add_clamp_counts<Reader>(source, counts);
  amax = block_reduce(amax, [](unsigned value) { return __reduce_max_sync(kWholeWarp, value); });
  const float multiplier =
      out.settle(out.scaling, call.given_scales, float_of(amax), out.scale_offset(line, 0), threadIdx.x == 0);
  if (out.data == nullptr) return;

  with_codec(out.element, [&](auto codec) {
#pragma unroll 1
    for (unsigned run = threadIdx.x; run < kept_runs; run += blockDim.x) {
      Kept<Reader> packet;
#pragma unroll
      for (int part = 0; part < packet.kChunks; ++part) packet.chunks[part] = chunk(run, part);
      store_in_warp(codec, out, line, Index{run} * kRun, packet.floats(), multiplier);
    }
  });
#pragma unroll 1
  for (Index step = (Index{kept_runs} + threadIdx.x) * kRun; step < source.columns; step += threads * kRun) {
    PendingRun<Reader> pending;
    pending.load(source, row, step);
    store_run<kRun>(out, line, step, pending.template packet<float>(source, step, counts).floats(), multiplier);
  }
}

}  // namespace

void cast_whole_rows(const CastCall& call, const Target& target) {
  with_reader(call.source, [&]<class Reader>(const Reader&) {
    constexpr int kRunBytes = sizeof(Kept<Reader>);
    const Index runs = round_up(ceil_div(call.source.columns, kRun), kWarpSize);
    const auto kept_runs = static_cast<int>(std::min<Index>(runs, kMostSharedBytes / kRunBytes));
    const int threads = threads_for_row(ceil_div(runs, 2 * PendingRun<Reader>::kBatch), kMostThreads);
    launch<whole_rows_kernel<Reader>>(target, {call.source.rows, threads, kept_runs * kRunBytes}, call,
                                      static_cast<unsigned>(kept_runs));
  });
}

}  // namespace warpsmith::quant
