#include <algorithm>

#include "core/parallel.hpp"
#include "quant/transpose.hpp"

namespace warpsmith {
namespace {

// Rows of x that are read together, so that their cache lines serve the next columns too.
constexpr Index kBand = 64;

template <class Bits>
void transpose_as(const TransposeCall& call) {
  const Index bands = ceil_div(call.x.first.rows, kBand);
  parallel_for(call.batches * bands, kBand * call.x.first.columns, [&](Index item) {
    const Index batch = item / bands;
    const Index first = item % bands * kBand;
    const Index end = std::min(first + kBand, call.x.first.rows);
    for (Index j = 0; j < call.x.first.columns; ++j) {
      for (Index i = first; i < end; ++i) call.y.at<Bits>(batch, j, i) = call.x.at<Bits>(batch, i, j);
    }
  });
}

void forward(const TransposeCall& call, const Target& /*target*/) {
  with_bits_type(size_of(call.x.first.dtype), [&]<class Bits>(Bits) { transpose_as<Bits>(call); });
}

}  // namespace

const TransposeKernels kTransposeCpu{forward};

}  // namespace warpsmith
