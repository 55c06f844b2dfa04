#pragma once

// The rings through which a block's warps hand each other tiles and operands. They know nothing of formats.

#include <cutlass/arch/barrier.h>

#include <cuda/std/array>
#include <cute/arch/cluster_sm90.hpp>

#include "device/tile_cursor.cuh"
#include "device/warp.cuh"

namespace warpsmith {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

/// A slot's `full` barrier completes when it has been written, and its `empty` barrier when it has been read.
template <int Slots>
struct Ring {
  cuda::std::array<std::uint64_t, Slots> full;
  cuda::std::array<std::uint64_t, Slots> empty;

  /// One warp's place in the ring.
  struct Position {
    int slot = 0;
    unsigned phase = 0;

    __device__ __forceinline__ void advance() {
      if (++slot < Slots) return;
      slot = 0;
      phase ^= 1U;
    }
  };

  __device__ __forceinline__ void initialise(int writers, int readers) {
    for (int slot = 0; slot < Slots; ++slot) {
      Barrier::init(&full[slot], writers);
      Barrier::init(&empty[slot], readers);
    }
  }

  __device__ __forceinline__ void await_full(Position at) const { Barrier::wait(&full[at.slot], at.phase); }
  __device__ __forceinline__ void await_empty(Position at) const { Barrier::wait(&empty[at.slot], at.phase ^ 1U); }

  /// Called by a whole warp: one arrival in each of the cluster's blocks.
  __device__ __forceinline__ void release_in_cluster(int slot, int blocks) const {
    Barrier::arrive(&empty[slot], lane_index(), static_cast<unsigned>(lane_index() < blocks));
  }
};

/// Tiles, from one warp of a block to its working warps.
struct TileFeed {
  static constexpr int kSlots = 2;
  static constexpr int kNoUnit = -1;
  using Position = Ring<kSlots>::Position;

  cuda::std::array<Tile, kSlots> tiles;
  Ring<kSlots> ring;
  int mailbox;  ///< Where a cluster's first block leaves the second its next unit.

  __device__ __forceinline__ void initialise(int working_warps) {
    ring.initialise(1, 32 * working_warps);
    mailbox = kNoUnit;
  }

  /// Takes units until none is left. A cluster's first is its own index and the rest come from `counter`, which
  /// starts at zero, so that long tiles and short ones even out. With no counter, clusters take units in turn.
  /// No result depends on who takes which.
  __device__ __forceinline__ void supply(const TileSchedule& schedule, int* counter) {
    const int rank = static_cast<int>(blockIdx.x) % schedule.cluster;
    const int clusters = static_cast<int>(gridDim.x) / schedule.cluster;
    TileCursor cursor(schedule);
    int unit = static_cast<int>(blockIdx.x) / schedule.cluster;
    for (Position at;;) {
      const Tile tile = cursor.find(unit, rank);
      if (lane_index() == 0) {
        tiles[at.slot] = tile;
        Barrier::arrive(&ring.full[at.slot]);
      }
      if (tile.group < 0) return;
      at.advance();
      ring.await_empty(at);
      if (lane_index() == 0) unit = clusters + (counter == nullptr ? unit : draw(counter, rank, schedule.cluster));
      unit = warp_uniform(unit);
    }
  }

  __device__ __forceinline__ Tile take(Position& at) {
    ring.await_full(at);
    const Tile tile = tiles[at.slot];
    Barrier::arrive(&ring.empty[at.slot]);
    at.advance();
    return tile;
  }

 private:
  /// The counter's next value, the same for both blocks of a cluster.
  __device__ __forceinline__ int draw(int* counter, int rank, int blocks) {
    constexpr unsigned kPauseNanoseconds = 64;
    int drawn = kNoUnit;
    if (rank == 1) {
      while ((drawn = atomicExch(&mailbox, kNoUnit)) == kNoUnit) __nanosleep(kPauseNanoseconds);
      return drawn;
    }
    drawn = atomicAdd(counter, 1);
    if (blocks == 1) return drawn;
    int* const other = static_cast<int*>(__cluster_map_shared_rank(&mailbox, 1));
    while (atomicCAS(other, kNoUnit, drawn) != kNoUnit) __nanosleep(kPauseNanoseconds);
    return drawn;
  }
};

}  // namespace warpsmith
