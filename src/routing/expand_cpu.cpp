#include "core/parallel.hpp"
#include "routing/expand.hpp"

namespace warpsmith {
namespace {

template <class Bits>
void expand_as(const ExpandCall& call) {
  const Index width = call.x.columns;
  parallel_for(call.y.rows, width, [&](Index row) {
    if (call.pos_to_expert.at<int>(row) >= 0) return;
    for (Index j = 0; j < width; ++j) call.y.at<Bits>(row, j) = 0;
  });
  parallel_for(call.x.rows, call.positions.columns * width, [&](Index token) {
    for (Index k = 0; k < call.positions.columns; ++k) {
      const int row = call.positions.at<int>(token, k);
      if (row < 0) continue;
      for (Index j = 0; j < width; ++j) call.y.at<Bits>(row, j) = call.x.at<Bits>(token, j);
    }
  });
}

void forward(const ExpandCall& call, const Target& /*target*/) {
  with_bits_type(size_of(call.x.dtype), [&]<class Bits>(Bits) { expand_as<Bits>(call); });
}

}  // namespace

const ExpandKernels kExpandCpu{forward};

}  // namespace warpsmith
