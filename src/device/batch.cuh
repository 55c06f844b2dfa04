#pragma once

// One launch for many tensors. Their addresses travel as the kernel's parameter, so nothing is copied to the device
// beforehand, and each block finds its tensor there.

#include <span>

#include "device/launch.cuh"
#include "formats/array.hpp"

namespace warpsmith {

inline constexpr int kBatchThreads = 256;

template <class Settings, class Tensor, int Most>
struct Batch {
  Settings settings;
  array<unsigned, Most> first_blocks;  ///< Of each tensor. Past the last, more than any block's number.
  array<Tensor, Most> tensors;

  [[nodiscard]] __device__ __forceinline__ int tensor_of(unsigned block) const {
    int index = 0;
#pragma unroll
    for (int half = Most / 2; half > 0; half /= 2) index += first_blocks[index + half] <= block ? half : 0;
    return index;
  }

  /// `Tensor` is made `of` each of the operands, and says how many `blocks` it takes.
  template <auto Kernel, class Operand>
  static void run(const Settings& settings, std::span<Operand> operands, const Target& target,
                  int shared_bytes = 0) {
    Batch batch{.settings = settings};
    for (std::size_t first = 0; first < operands.size(); first += Most) {
      Index blocks = 0;
      batch.first_blocks.fill(~0U);
      for (std::size_t i = 0; i < Most && first + i < operands.size(); ++i) {
        batch.first_blocks[i] = static_cast<unsigned>(blocks);
        batch.tensors[i] = Tensor::of(operands[first + i]);
        blocks += Tensor::blocks(operands[first + i]);
      }
      launch<Kernel>(target, {blocks, kBatchThreads, shared_bytes}, batch);
    }
  }
};

}  // namespace warpsmith
