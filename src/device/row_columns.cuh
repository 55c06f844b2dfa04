#pragma once

// Where the resident row kernel keeps what an op knows about its columns.

#include "device/group_reduce.cuh"
#include "device/row_op.cuh"
#include "device/row_share.cuh"

namespace warpsmith::row_kernels {

/// A thread's slots in an area of shared memory that has `Chunks` for each of the plan's stage_slots. Each warp's
/// lie together, so they are at constant offsets from the first.
template <int Chunks>
struct ThreadSlots {
  uint4* first;

  static __device__ __forceinline__ ThreadSlots in(uint4* area, const RowPlan& plan) {
    const int warps = static_cast<int>(blockDim.x) / kWarpSize;  // A power of two.
    const int rounds = plan.stage_slots / kWarpSize;             // Of all warps. The first ones may have one more.
    const int earlier = (warp_index() * (rounds >> (__ffs(warps) - 1))) + min(warp_index(), rounds & (warps - 1));
    return {held_shared_address(area + (Index{earlier} * Chunks * kWarpSize)) + lane_index()};
  }

  [[nodiscard]] __device__ __forceinline__ uint4& at(int chunk, int round) const {
    return first[((Index{round} * Chunks) + chunk) * kWarpSize];
  }
};

/// An op's Columns for each round of a thread. They are in registers, but for what the op wants in shared memory.
template <class Op>
class HeldColumns {
  using Columns = Op::Columns;
  static constexpr int kRegisterRounds = Op::kThreadColumns / Op::kLanes;

 public:
  static constexpr int kRounds = kRegisterRounds + (Op::kSparePackets > 0 ? 1 : 0);

  __device__ __forceinline__ HeldColumns(const Op& op, const cuda::std::array<ColumnLoads<Op>, kRounds>& loads,
                                         int count, uint4* shared, const RowPlan& plan) {
#pragma unroll
    for (int round = 0; round < kRegisterRounds; ++round) registers_[round] = loads[round].columns(op);
    if constexpr (Op::kSparePackets > 0) {
      if (count == kRounds) spare() = loads.back().columns(op);
    }
    if constexpr (Op::kSharedWeights) {
      weights_ = weights_.in(shared + (plan.stages * Op::In::kChunks * plan.stage_slots), plan);
      for_each_round<kRegisterRounds>(count, [&](int round) {
        const auto packet = Weights::rounded(registers_[round].weights);
#pragma unroll
        for (int chunk = 0; chunk < Weights::kChunks; ++chunk) weights_.at(chunk, round) = packet.chunks[chunk];
      });
    }
  }

  __device__ __forceinline__ Columns& operator[](int round) {
    if constexpr (Op::kSparePackets > 0) {
      if (round == kRegisterRounds) return spare();
    }
    if constexpr (Op::kSharedWeights) {
      Weights packet;
#pragma unroll
      for (int chunk = 0; chunk < Weights::kChunks; ++chunk) packet.chunks[chunk] = weights_.at(chunk, round);
      registers_[round].weights = packet.floats();
    }
    return registers_[round];
  }

 private:
  using Weights = Packet<float, Op::kLanes>;

  // Only a block's first threads have the last round.
  static __device__ __forceinline__ Columns& spare() {
    using Spares = cuda::std::array<Columns, Op::kSparePackets>;
    static_assert(sizeof(Spares) + sizeof(typename GroupReducer<typename Op::Stat>::Storage) <=
                  kReductionSharedBytes);
    __shared__ __align__(16) Spares spares;
    return spares[threadIdx.x];
  }

  cuda::std::array<Columns, kRegisterRounds> registers_;
  ThreadSlots<Weights::kChunks> weights_{};  // After the stages.
};

}  // namespace warpsmith::row_kernels
