#pragma once

// What the kernels share that update many contiguous tensors in one launch.

#include <algorithm>
#include <vector>

#include "device/batch.cuh"
#include "device/packet.cuh"
#include "optimizer/adamw.hpp"

namespace warpsmith::optimizer {

inline constexpr int kThreads = kBatchThreads;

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
