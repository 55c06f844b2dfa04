// Rows move in units, the widest that their layouts allow. A thread reads one unit of a token and writes it to all
// of that token's positions, so rows of any width keep every thread busy. The stores are marked as streaming, which
// is 1% quicker on an H100.

#include "device/frame.hpp"
#include "device/launch.cuh"
#include "routing/access.cuh"
#include "routing/expand.hpp"

namespace warpsmith {
namespace {

constexpr int kThreads = 256;

// The threads of token t also clear the padding among the `rows_each` output rows from t · rows_each.
template <class Unit>
__global__ void __launch_bounds__(kThreads)
    expand_kernel(const __grid_constant__ ExpandCall call, const Index rows_each) {
  const Index item = (Index{blockIdx.x} * kThreads) + threadIdx.x;
  const Index token = item / call.x.columns;
  const Index column = item - (token * call.x.columns);
  const Matrix owners{call.pos_to_expert.data, 1, min(call.y.rows, (token + 1) * rows_each), 0,
                      call.pos_to_expert.stride};

  const bool is_token = token < call.x.rows;
  const Unit unit = is_token ? call.x.at<Unit>(token, column) : Unit{};
#pragma unroll 1
  for (Index first = 0; is_token && first < call.positions.columns; first += kSlotBatch) {
    const auto rows = load_batch(call.positions, token, first, kNothing);
#pragma unroll
    for (const int row : rows) {
      if (row >= 0 && row < call.y.rows) store_streaming(&call.y.at<Unit>(row, column), unit);
    }
  }
#pragma unroll 1
  for (Index first = token * rows_each; first < owners.columns; first += kSlotBatch) {
    const auto experts = load_batch(owners, 0, first, 0);
#pragma unroll
    for (int i = 0; i < kSlotBatch; ++i) {
      if (experts[i] < 0) call.y.at<Unit>(first + i, column) = Unit{};
    }
  }
}

void forward(const ExpandCall& given, const Target& target) {
  if (given.y.size() == 0) return;
  const Index element_bytes = size_of(given.x.dtype);
  Index unit_bytes = kPacketBytes;
  while (unit_bytes > element_bytes && !(given.x.splits_into(unit_bytes) && given.y.splits_into(unit_bytes))) {
    unit_bytes /= 2;
  }
  ExpandCall call = given;
  for (Matrix* matrix : {&call.x, &call.y}) {
    matrix->columns /= unit_bytes / element_bytes;
    matrix->row_stride /= unit_bytes / element_bytes;
  }

  const Index rows_each = round_up(std::max<Index>(call.positions.columns, 1), kSlotBatch);
  const Index tokens = std::max(call.x.rows, ceil_div(call.y.rows, rows_each));
  const auto launch_as = [&]<class Unit>(Unit) {
    launch<expand_kernel<Unit>>(target, {ceil_div(tokens * call.x.columns, kThreads), kThreads}, call, rows_each);
  };
  if (unit_bytes == kPacketBytes) {
    launch_as(uint4{});
  } else {
    with_bits_type(unit_bytes, launch_as);
  }
}

}  // namespace

const ExpandKernels kExpandCuda{forward};

}  // namespace warpsmith
