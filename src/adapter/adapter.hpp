#pragma once

// Packing is a pass that any backend runs as it is.

#include "adapter/dropped.hpp"
#include "core/target.hpp"

namespace warpsmith::adapter {

/// One of an adapter's two factors, seen as [experts, ranks, length], and its packed form.
struct Factor {
  Matrix source;  ///< The first expert's.
  Index expert_stride = 0;
  Index first = 0;  ///< Where the source begins along the packed length.
  Matrix packed;    ///< The first expert's, from the adapter's first rank, with a row for each rank to write.
  Index packed_expert_stride = 0;
  Index scaled_offset = 0;

  WS_HOST_DEVICE void write(Index expert, Index rank, Index place, float scale) const {
    const Index column = place - first;
    const bool inside = rank < source.rows && column >= 0 && column < source.columns;
    const Index from = (expert * expert_stride) + source.offset(rank, column);
    const float value = inside ? load_float({source.data, 1, source.dtype}, from) : 0.0F;
    const Vector out{packed.data, 1, packed.dtype};
    const Index to = (expert * packed_expert_stride) + packed.offset(rank, place);
    store_float(out, to, value);
    store_float(out, to + scaled_offset, inside ? value * scale : 0.0F);
  }
};

struct PackCall {
  struct Adapter {
    Factor a;
    Factor b;
    float scale = 1;

    /// For one expert.
    [[nodiscard]] WS_HOST_DEVICE Index size() const { return a.packed.size() + b.packed.size(); }
  };

  array<Adapter, kMostInCall> adapters{};
  Index experts = 0;
  Index size = 0;  ///< That of all the adapters.

  [[nodiscard]] Index count() const { return experts * size; }

  /// Neighbouring indices write neighbouring elements.
  WS_HOST_DEVICE void operator()(Index index) const {
    const Index expert = index / size;
    Index in_a = index % size;
    const Adapter* adapter = adapters.data();
    for (; in_a >= adapter->size(); ++adapter) in_a -= adapter->size();
    const auto& [a, b, scale] = *adapter;
    if (const Index in_b = in_a - a.packed.size(); in_b >= 0) {
      b.write(expert, in_b % b.packed.rows, in_b / b.packed.rows, scale);
    } else {
      a.write(expert, in_a / a.packed.columns, in_a % a.packed.columns, scale);
    }
  }
};

struct Kernels {
  void (*pack)(const PackCall&, const Target&);
  void (*dropout)(const DropoutCall&, const Target&);
  void (*multiply)(const DroppedCall&, const Target&);
};

extern const Kernels kCuda;

}  // namespace warpsmith::adapter
