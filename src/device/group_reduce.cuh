#pragma once

// Reduces a value over the threads that share a row: part of a warp, some warps, or a cluster of blocks.

#include <cuda/ptx>
#include <cuda/std/array>
#include <cuda/std/bit>

#include "core/device.hpp"
#include "device/row_plan.hpp"
#include "device/shared_memory.cuh"
#include "device/warp.cuh"

namespace warpsmith {

/// `pointer` to shared memory, held in a register. The compiler would otherwise work the address out again at
/// each use, from a special register that is slow to read. It must be the same across the warp.
template <class T>
__device__ __forceinline__ T* held_shared_address(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(warp_uniform(shared_address(pointer))));
}

/// A plain sum, as a Stat.
struct Sum {
  float value = 0.0F;

  template <class Group>
  [[nodiscard]] __device__ __forceinline__ Sum across(const Group& lanes) const {
    return {lanes.sum(value)};
  }
};

struct SumPair {
  float first = 0.0F;
  float second = 0.0F;

  __device__ __forceinline__ void operator+=(const SumPair& other) {
    *this = {first + other.first, second + other.second};
  }

  template <class Group>
  [[nodiscard]] __device__ __forceinline__ SumPair across(const Group& lanes) const {
    return {lanes.sum(first), lanes.sum(second)};
  }
};

/// A `Stat` is trivially copyable, a whole number of 32-bit words and the identity when value-initialised.
/// `stat.across(lane_group)` combines the lanes' values. The plan fixes the order, so results repeat exactly.
template <class Largest>
class GroupReducer {
  template <class Stat>
  static constexpr int kWords = sizeof(Stat) / sizeof(unsigned);
  template <class Stat>
  using WordsOf = cuda::std::array<unsigned, kWords<Stat>>;
  using Words = WordsOf<Largest>;

  struct Slots {
    cuda::std::array<Words, kRowBlockThreads / kWarpSize> warps;
    cuda::std::array<Words, kMaxClusterSize> blocks;
    std::uint64_t arrivals;
  };

 public:
  /// Rounds alternate between two sets of slots, so one barrier a round is enough: a thread can write a set
  /// again only after the next round's barrier, which every reader of that set has reached.
  using Storage = cuda::std::array<Slots, 2>;
  static_assert(sizeof(Storage) <= kReductionSharedBytes);

  /// Every thread of the cluster must construct the reducer, make each call and then `close` it.
  __device__ __forceinline__ GroupReducer(Storage& storage, int row_threads, int cluster_size)
      : sets_(storage.data()), row_threads_(row_threads), cluster_size_(cluster_size) {
    sets_ = held_shared_address(sets_);
#if __CUDA_ARCH__ >= 900
    if (cluster_size_ == 1) return;
    namespace ptx = cuda::ptx;
    if (threadIdx.x == 0) {
      for (Slots& slots : storage) ptx::mbarrier_init(&slots.arrivals, 1);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __syncwarp();
    sync_cluster();  // No peer sends before these barriers exist.
#endif
  }

  /// The group's total, in each of its threads.
  template <class Stat = Largest>
  __device__ __forceinline__ Stat operator()(Stat stat) {
    static_assert(sizeof(Stat) <= sizeof(Largest));
    if (row_threads_ < kWarpSize) return across_lanes(stat, row_threads_);
    stat = stat.across(LaneGroup<kWarpSize>{});
    if (row_threads_ == kWarpSize) return stat;

    const unsigned warp = threadIdx.x / kWarpSize;
    const unsigned warps = static_cast<unsigned>(row_threads_) / kWarpSize;
    Slots& slots = sets_[round_ % 2];
    if (threadIdx.x % kWarpSize == 0) {
      const auto words = cuda::std::bit_cast<WordsOf<Stat>>(stat);
#pragma unroll
      for (int word = 0; word < kWords<Stat>; ++word) slots.warps[warp][word] = words[word];
    }
    __syncthreads();
    // In a cluster only the first warp, which sends it, needs the block's total.
    if (cluster_size_ == 1 || warp_uniform(warp) == 0) {
      const unsigned source = (warp & ~(warps - 1)) | (threadIdx.x & (warps - 1));
      stat = across_lanes(stat_in<Stat>(slots.warps[source]), static_cast<int>(warps));
    }
#if __CUDA_ARCH__ >= 900
    if (cluster_size_ > 1) stat = across_blocks(stat, slots);
#endif
    ++round_;
    return stat;
  }

  /// Whether `holds`, which must be the same across each group, is true for any group that has to make its calls
  /// together with this one.
  [[nodiscard]] __device__ __forceinline__ bool any(bool holds) const {
    if (row_threads_ <= kWarpSize) return __any_sync(kWholeWarp, static_cast<int>(holds)) != 0;
    return static_cast<unsigned>(row_threads_) == blockDim.x ? holds
                                                             : __syncthreads_or(static_cast<int>(holds)) != 0;
  }

  /// Keeps each block alive until its last sends have landed.
  __device__ __forceinline__ void close() const {
#if __CUDA_ARCH__ >= 900
    if (cluster_size_ > 1) sync_cluster();
#endif
  }

 private:
  template <class Stat>
  static __device__ __forceinline__ Stat stat_in(const Words& slot) {
    WordsOf<Stat> words;
#pragma unroll
    for (int word = 0; word < kWords<Stat>; ++word) words[word] = slot[word];
    return cuda::std::bit_cast<Stat>(words);
  }

  /// For fewer lanes than a warp.
  template <class Stat>
  static __device__ __forceinline__ Stat across_lanes(const Stat& stat, int lanes) {
    if (lanes >= 8) return lanes == 8 ? stat.across(LaneGroup<8>{}) : stat.across(LaneGroup<16>{});
    if (lanes == 4) return stat.across(LaneGroup<4>{});
    return lanes == 2 ? stat.across(LaneGroup<2>{}) : stat;
  }

#if __CUDA_ARCH__ >= 900
  // Relaxed, so that it does not wait for the rows being written and prefetched.
  static __device__ __forceinline__ void sync_cluster() {
    cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
    cuda::ptx::barrier_cluster_wait();
  }

  // Each block stores its total into every block, counted in bytes by the receiver's barrier. A peer reuses
  // these slots two rounds on, which takes this block's next send, which follows the next __syncthreads and
  // so all reads here.
  template <class Stat>
  __device__ __forceinline__ Stat across_blocks(const Stat& stat, Slots& slots) const {
    namespace ptx = cuda::ptx;
    const int peer = static_cast<int>(threadIdx.x);
    if (peer == 0) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &slots.arrivals,
                                     cluster_size_ * sizeof(Stat));
    }
    if (peer < cluster_size_) {
      const auto words = cuda::std::bit_cast<WordsOf<Stat>>(stat);
      auto* remote = static_cast<Slots*>(__cluster_map_shared_rank(&slots, peer));
      Words& mine = remote->blocks[blockIdx.x & (cluster_size_ - 1)];
#pragma unroll
      for (int word = 0; word < kWords<Stat>; ++word) ptx::st_async(&mine[word], words[word], &remote->arrivals);
    }
    while (!ptx::mbarrier_try_wait_parity(&slots.arrivals, (round_ / 2) % 2)) {
    }
    return across_lanes(stat_in<Stat>(slots.blocks[threadIdx.x & (cluster_size_ - 1)]), cluster_size_);
  }
#endif

  Slots* sets_;
  int row_threads_;
  int cluster_size_;
  unsigned round_ = 0;
};

}  // namespace warpsmith
