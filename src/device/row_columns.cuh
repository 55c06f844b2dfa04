#pragma once

// Where the resident row kernel keeps what an op knows about its columns.

#include "device/group_reduce.cuh"
#include "device/row_op.cuh"
#include "device/row_share.cuh"

namespace warpsmith::row_kernels {

/// A thread's place in an area of shared memory, where `slots` is its first.
__device__ __forceinline__ uint4* slot_at(uint4* slots, const RowPlan& plan, int chunk, int round) {
  return slots + ((chunk * plan.stage_slots) + (round * static_cast<int>(blockDim.x)));
}

/// An op's Columns for each round of a thread. They are in registers, but for what the op wants in shared memory.
template <class Op>
class HeldColumns {
  using Columns = Op::Columns;
  static constexpr int kRegisterRounds = Op::kThreadColumns / Op::kLanes;

 public:
  static constexpr int kRounds = kRegisterRounds + (Op::kSparePackets > 0 ? 1 : 0);

  __device__ __forceinline__ HeldColumns(const Op& op, const cuda::std::array<ColumnLoads<Op>, kRounds>& loads,
                                         int count, uint4* shared, const RowPlan& plan)
      : plan_(plan) {
#pragma unroll
    for (int round = 0; round < kRegisterRounds; ++round) registers_[round] = loads[round].columns(op);
    if constexpr (Op::kSparePackets > 0) {
      if (count == kRounds) spare() = loads.back().columns(op);
    }
    if constexpr (Op::kSharedWeights) {
      weights_ = held_shared_address(shared) + (plan.stages * Op::In::kChunks * plan.stage_slots) + threadIdx.x;
      for_each_round<kRegisterRounds>(count, [&](int round) {
        const auto packet = Weights::rounded(registers_[round].weights);
#pragma unroll
        for (int chunk = 0; chunk < Weights::kChunks; ++chunk) {
          *slot_at(weights_, plan_, chunk, round) = packet.chunks[chunk];
        }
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
      for (int chunk = 0; chunk < Weights::kChunks; ++chunk) {
        packet.chunks[chunk] = *slot_at(weights_, plan_, chunk, round);
      }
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

  const RowPlan& plan_;
  cuda::std::array<Columns, kRegisterRounds> registers_;
  uint4* weights_ = nullptr;  // After the stages. Each thread touches only its own.
};

}  // namespace warpsmith::row_kernels
