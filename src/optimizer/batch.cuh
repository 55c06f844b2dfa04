#pragma once

// One launch updates many contiguous tensors. Their addresses travel as the kernel's parameter, so nothing is
// copied to the device beforehand, and each block finds its tensor there.

#include <algorithm>
#include <vector>

#include "device/launch.cuh"
#include "device/packet.cuh"
#include "optimizer/adamw.hpp"

namespace warpsmith::optimizer {

inline constexpr int kThreads = 256;

/// A parameter with its gradient and moments.
template <class T, class Moment, int Lanes>
struct DenseTensor {
  T* parameter;
  const T* gradient;
  Moment* exp_avg;
  Moment* exp_avg_sq;
  const float* step;
  std::uint64_t key;

  static DenseTensor of(const AdamWOperands& x) {
    return {static_cast<T*>(x.parameter.data),
            static_cast<const T*>(x.gradient.data),
            static_cast<Moment*>(x.exp_avg.data),
            static_cast<Moment*>(x.exp_avg_sq.data),
            x.step,
            x.key};
  }

  struct Loaded {
    Slice<Lanes> slice;
    Packet<T, Lanes> parameter;
    Packet<T, Lanes> gradient;
    Packet<Moment, Lanes> exp_avg;
    Packet<Moment, Lanes> exp_avg_sq;
  };

  [[nodiscard]] __device__ __forceinline__ Loaded load(const Slice<Lanes>& slice) const {
    const auto from = [&]<class Element>(const Element* data) {
      return RowReader<Element, Lanes>{data, 1, is_packet_aligned(data), false}.load(slice);
    };
    return {slice, from(parameter), from(gradient), from(exp_avg), from(exp_avg_sq)};
  }

  /// Stores the three results, and returns the parameter's.
  __device__ __forceinline__ Floats<Lanes> update(const AdamWStep<T, Moment>& rule, const Loaded& loaded) const {
    Floats<Lanes> values = loaded.parameter.floats();
    Floats<Lanes> mean = loaded.exp_avg.floats();
    Floats<Lanes> square = loaded.exp_avg_sq.floats();
    const Floats<Lanes> slope = loaded.gradient.floats();
    Words<kDrawElements> noise;
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) {
      if (lane % kDrawElements == 0) noise = rule.draw(loaded.slice.column + lane);
      rule.apply(values[lane], slope[lane], mean[lane], square[lane], noise[lane % kDrawElements]);
    }
    store(parameter, loaded.slice, values);
    store(exp_avg, loaded.slice, mean);
    store(exp_avg_sq, loaded.slice, square);
    return values;
  }
};

template <class Tensor, int Most>
struct Batch {
  AdamWSettings settings;
  array<unsigned, Most> first_blocks;  ///< Of each tensor. Past the last, more than any block's number.
  array<Tensor, Most> tensors;

  [[nodiscard]] __device__ __forceinline__ int tensor_of(unsigned block) const {
    int index = 0;
#pragma unroll
    for (int half = Most / 2; half > 0; half /= 2) index += first_blocks[index + half] <= block ? half : 0;
    return index;
  }

  /// `Tensor` is made `of` each of the operands, and says how many `blocks` it takes.
  template <auto Kernel, class Operands>
  static void run(const AdamWSettings& settings, std::span<const Operands* const> operands, const Target& target,
                  int shared_bytes = 0) {
    Batch batch{.settings = settings};
    for (std::size_t first = 0; first < operands.size(); first += Most) {
      Index blocks = 0;
      batch.first_blocks.fill(~0U);
      for (std::size_t i = 0; i < Most && first + i < operands.size(); ++i) {
        batch.first_blocks[i] = static_cast<unsigned>(blocks);
        batch.tensors[i] = Tensor::of(*operands[first + i]);
        blocks += Tensor::blocks(*operands[first + i]);
      }
      launch<Kernel>(target, {blocks, kThreads, shared_bytes}, batch);
    }
  }
};

/// Calls `body(T{}, Moment{}, alike)` with the tensors of each pair of types.
template <class Operands, class Body>
void for_each_kind(std::span<const Operands> all, const Body& body) {
  std::vector<const Operands*> tensors;
  tensors.reserve(all.size());
  for (const Operands& x : all) tensors.push_back(&x);
  for (auto begin = tensors.begin(); begin != tensors.end();) {
    const Operands& model = **begin;
    const auto end = std::partition(begin, tensors.end(), [&](const Operands* x) {
      return x->parameter.dtype == model.parameter.dtype && x->exp_avg.dtype == model.exp_avg.dtype;
    });
    model.with_types([&](auto type, auto moment) { body(type, moment, std::span(begin, end)); });
    begin = end;
  }
}

void update_and_cast(const AdamWCall& call, const Target& target);

}  // namespace warpsmith::optimizer
