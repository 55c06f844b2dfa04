#pragma once

// The passes over operands and results that come before and after a product, as a device runs them.

#include <cstring>

#include "gemm/gemm.hpp"
#include "quant/cast.hpp"
#include "quant/cast_back.hpp"

namespace warpsmith::scaled {

/// The first of them.
inline Matrix as_matrix(const Matrices& m) {
  return {m.data, m.rows, m.columns, m.row_stride, m.column_stride, m.dtype};
}

/// Copies floats to float32.
struct Widening {
  Matrices from;
  Matrices to;

  [[nodiscard]] Index count() const { return Index{from.rows} * from.columns; }

  WS_HOST_DEVICE void operator()(Index index) const {
    const Index row = index / from.columns;
    *to.at<float>(row, index % from.columns) = load_float(from.row(row), index % from.columns);
  }
};

/// Gathers the atoms of scales that were swizzled group by group into the layout of the whole tensor.
struct Regrouping {
  static constexpr int kAtomBytes = 512;
  static constexpr int kPart = 16;

  const std::uint8_t* from;
  std::uint8_t* to;
  GroupTable groups;
  Index atoms_down;
  Index atoms_along;
  int atom_rows;  ///< The rows of the groups that an atom covers.

  [[nodiscard]] Index count() const {
    return groups.count == 0 ? 0 : atoms_down * atoms_along * (kAtomBytes / kPart);
  }

  WS_HOST_DEVICE void operator()(Index index) const {
    const Index atom = index / (kAtomBytes / kPart);
    const Index along = atom % atoms_along;
    int group = 0;
    for (int after = groups.count; after - group > 1;) {
      const int middle = (group + after) / 2;
      (groups.span(middle).start <= along * atom_rows ? group : after) = middle;
    }
    const GroupSpan span = groups.span(group);
    const Index first = span.start / atom_rows;
    const Index width = ceil_div(span.live, atom_rows);
    const Index source = (first * atoms_down) + (atom / atoms_along * width) + (along - first);
    // Dead rows have no scales, and bounds that are invalid may point anywhere.
    if (along - first >= width || source < 0 || source >= atoms_down * atoms_along) {
      memset(to + (index * kPart), 0, kPart);
    } else {
      memcpy(to + (index * kPart), from + (source * kAtomBytes) + (index * kPart % kAtomBytes), kPart);
    }
  }
};

struct Passes {
  const quant::CastBackKernels* decoding;
  const quant::CastKernels* casting;
  void (*widen)(const Widening&, const Target&);
  void (*regroup)(const Regrouping&, const Target&);
};

extern const Passes kCpuPasses;
extern const Passes kCudaPasses;

}  // namespace warpsmith::scaled
