// A stable counting sort in two launches. The first leaves a histogram for each chunk of slots. In the second, each
// block adds up those histograms for itself and places its own chunk, so no block ever waits for another. Both take
// the experts a tile at a time, which bounds their shared memory. Atomics only ever add integers.

#include <cub/block/block_scan.cuh>
#include <cuda/std/array>
#include <cuda/std/utility>

#include "device/launch.cuh"
#include "device/warp.cuh"
#include "routing/mapping.hpp"

namespace warpsmith {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTileExperts = 256;

// Each block takes a chunk of slots, and each of its warps a run of that chunk.
struct Chunks {
  int count;
  int run_slots;

  static Chunks of(const Slots& slots, const DeviceInfo& device) {
    const Index most = std::min<Index>(max_chunks(slots.experts), device.sm_count);
    const Index total = std::max(slots.count(), 1);
    const Index run = std::max<Index>(ceil_div(total, most * kWarps), kWarpSize);
    return {static_cast<int>(ceil_div(total, run * kWarps)), static_cast<int>(run)};
  }

  /// Calls `body(slot, expert)` on this warp's run, in order and with all lanes. Past the last slot both are
  /// kNothing.
  template <class Body>
  __device__ __forceinline__ void for_each_slot(const Slots& slots, const Body& body) const {
    const Index first = ((Index{blockIdx.x} * kWarps) + (threadIdx.x / kWarpSize)) * run_slots;
    const Index end = min(first + run_slots, Index{slots.count()});
    for (Index base = first; base < end; base += kWarpSize) {
      const int slot = live_or_nothing(base + (threadIdx.x % kWarpSize), end);
      body(slot, slot == kNothing ? kNothing : slots.expert(slot));
    }
  }
};

struct Tile {
  int first;
  int size;

  __device__ Tile(int first_expert, int experts) : first(first_expert), size(min(experts - first, kTileExperts)) {}

  /// The expert's place in this tile, or kNothing.
  [[nodiscard]] __device__ int local(int expert) const { return live_or_nothing(expert - first, size); }

  __device__ __forceinline__ void count(const Slots& slots, const Chunks& chunks, int* counts) const {
    chunks.for_each_slot(slots, [&](int /*slot*/, int expert) {
      if (local(expert) != kNothing) atomicAdd(&counts[local(expert)], 1);
    });
  }
};

using TileCounts = cuda::std::array<int, kTileExperts>;

__global__ void __launch_bounds__(kThreads) histogram_kernel(const Slots slots, const Chunks chunks) {
  __shared__ TileCounts counts;
  const int own = static_cast<int>(threadIdx.x);
  for (int first = 0; first < slots.experts; first += kTileExperts) {
    const Tile tile(first, slots.experts);
    if (own < tile.size) counts[own] = 0;
    __syncthreads();
    tile.count(slots, chunks, counts.data());
    __syncthreads();  // From here each count has one reader, which also clears it for the next tile.
    if (own < tile.size) slots.histograms[(Index{blockIdx.x} * slots.experts) + first + own] = counts[own];
  }
}

// The lanes that hold the same place in a tile, or kNothing. __match_any_sync takes a step for each distinct value.
__device__ __forceinline__ unsigned lanes_with(int local) {
  unsigned peers = kWholeWarp;
#pragma unroll
  for (int bit = 1; bit <= kTileExperts; bit *= 2) {
    const bool set = (local & bit) != 0;
    peers &= __ballot_sync(kWholeWarp, static_cast<int>(set)) ^ (set ? 0U : kWholeWarp);
  }
  return peers;
}

// What a block knows of the experts of one tile.
struct Placer {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  cuda::std::array<TileCounts, kWarps> runs;  // A run's counts at first, and then its next positions.
  TileCounts totals;
  TileCounts earlier;  // The slots in earlier chunks.
  TileCounts starts;
  Scan::TempStorage scan;

  __device__ __forceinline__ void clear(const Tile& tile) {
    for (int i = static_cast<int>(threadIdx.x % kWarpSize); i < tile.size; i += kWarpSize) {
      runs[threadIdx.x / kWarpSize][i] = 0;
    }
    if (threadIdx.x < kTileExperts) totals[threadIdx.x] = earlier[threadIdx.x] = 0;
  }

  __device__ __forceinline__ void add_histograms(const Slots& slots, const Tile& tile) {
    const int sharers = kThreads / tile.size;
    const int local = static_cast<int>(threadIdx.x) % tile.size;
    const int share = static_cast<int>(threadIdx.x) / tile.size;
    if (share >= sharers || share >= gridDim.x) return;
    int total = 0;
    int before = 0;
#pragma unroll 8
    for (int chunk = share; chunk < gridDim.x; chunk += sharers) {
      const int count = slots.histograms[(Index{chunk} * slots.experts) + tile.first + local];
      total += count;
      before += chunk < blockIdx.x ? count : 0;
    }
    atomicAdd(&totals[local], total);
    atomicAdd(&earlier[local], before);
  }

  /// Gives the tile's experts their ranges from row `base`, and returns the row after them.
  __device__ __forceinline__ int lay_out(const MappingCall& call, const Tile& tile, int base) {
    const int own = static_cast<int>(threadIdx.x);
    const int padded = own < tile.size ? call.padded(totals[own]) : 0;
    int offset = 0;
    int tile_rows = 0;
    Scan(scan).ExclusiveSum(padded, offset, tile_rows);
    if (own < tile.size) {
      starts[own] = base + offset;
      if (blockIdx.x == 0) call.set_range(tile.first + own, base + offset, padded);
      int next = base + offset + earlier[own];
#pragma unroll
      for (TileCounts& run : runs) next += cuda::std::exchange(run[own], next);
    }
    return base + tile_rows;
  }

  __device__ __forceinline__ void place(const MappingCall& call, const Chunks& chunks, const Tile& tile) {
    TileCounts& next = runs[threadIdx.x / kWarpSize];
    chunks.for_each_slot(call.slots, [&](int slot, int expert) {
      const int local = tile.local(expert);
      const unsigned peers = lanes_with(local);
      const int rank = __popc(peers & ((1U << (threadIdx.x % kWarpSize)) - 1));
      const int position = local == kNothing ? kNothing : next[local] + rank;
      __syncwarp();  // All have read `next` before the first of each expert's lanes moves it on,
      if (local != kNothing && rank == 0) next[local] = position + __popc(peers);
      __syncwarp();  // and it has moved before the next slots read it.
      const bool dead = slot != kNothing && expert == kNothing && tile.first == 0;
      if (local != kNothing || dead) call.place(slot, expert, position);
    });
  }

  /// The warps of the grid share out the experts.
  __device__ __forceinline__ void pad(const MappingCall& call, const Tile& tile) const {
    const int lane = static_cast<int>(threadIdx.x % kWarpSize);
    for (unsigned i = blockIdx.x + (threadIdx.x / kWarpSize * gridDim.x); i < tile.size; i += kWarps * gridDim.x) {
      call.pad(starts[i] + totals[i] + lane, starts[i] + call.padded(totals[i]), kWarpSize);
    }
  }
};

__global__ void __launch_bounds__(kThreads)
    place_kernel(const __grid_constant__ MappingCall call, const Chunks chunks) {
  __shared__ Placer placer;
  int rows_used = 0;
  for (int first = 0; first < call.slots.experts; first += kTileExperts) {
    const Tile tile(first, call.slots.experts);
    placer.clear(tile);
    __syncthreads();
    tile.count(call.slots, chunks, placer.runs[threadIdx.x / kWarpSize].data());
    placer.add_histograms(call.slots, tile);
    __syncthreads();  // The counts are complete before they are turned into positions,
    rows_used = placer.lay_out(call, tile, rows_used);
    __syncthreads();  // which are complete before the warps use them,
    placer.place(call, chunks, tile);
    placer.pad(call, tile);
    __syncthreads();  // which is over before the next tile clears them.
  }
  call.pad(rows_used + (Index{blockIdx.x} * kThreads) + threadIdx.x, call.rows,
           static_cast<int>(gridDim.x) * kThreads);
}

// A warp for each expert.
__global__ void __launch_bounds__(kThreads) totals_kernel(const CountCall call, const Chunks chunks) {
  const Index expert = (Index{blockIdx.x} * kWarps) + (threadIdx.x / kWarpSize);
  if (expert >= call.slots.experts) return;
  int total = 0;
  for (Index chunk = threadIdx.x % kWarpSize; chunk < chunks.count; chunk += kWarpSize) {
    total += call.slots.histograms[(chunk * call.slots.experts) + expert];
  }
  total = LaneGroup<kWarpSize>{}.sum(total);
  if (threadIdx.x % kWarpSize == 0) call.set_total(static_cast<int>(expert), total);
}

Chunks launch_histograms(const Slots& slots, const Target& target) {
  const Chunks chunks = Chunks::of(slots, target.device);
  launch<histogram_kernel>(target, {chunks.count, kThreads}, slots, chunks);
  return chunks;
}

void map(const MappingCall& call, const Target& target) {
  const Chunks chunks = launch_histograms(call.slots, target);
  launch<place_kernel>(target, {chunks.count, kThreads}, call, chunks);
}

void count(const CountCall& call, const Target& target) {
  const Chunks chunks = launch_histograms(call.slots, target);
  launch<totals_kernel>(target, {ceil_div(call.slots.experts, kWarps), kThreads}, call, chunks);
}

}  // namespace

const MappingKernels kMappingCuda{map, count};

}  // namespace warpsmith
