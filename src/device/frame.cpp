#include "device/frame.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>

namespace warpsmith {
namespace {

// Rows of this many packets are shared by 2 to 32 threads.
constexpr Index kNarrowFrom = 12;
constexpr Index kNarrowTo = 128;

Index element_address(const Rows& rows) {
  return static_cast<Index>(reinterpret_cast<std::uintptr_t>(rows.data)) / size_of(rows.dtype);
}

// How far apart the rows' phases are: the step's lowest bit, since the alignment is a power of two.
int phase_spacing(const Frame& frame) {
  return frame.phase_step == 0 ? frame.alignment : frame.phase_step & -frame.phase_step;
}

}  // namespace

RowRange plain_rows(std::span<const FramedRows> inputs) {
  RowRange plain{.end = std::numeric_limits<Index>::max()};
  for (const FramedRows& input : inputs) {
    if (input.rows.run_length != 0) return {};
    plain = {std::max(plain.first, input.padded.first), std::min(plain.end, input.padded.end)};
  }
  return plain;
}

Frame Frame::of(const Rows& leader) {
  const int lanes = kPacketBytes / size_of(leader.dtype);
  const bool narrow = leader.width >= kNarrowFrom * lanes && leader.width < kNarrowTo * lanes;
  const int alignment = narrow ? 2 * lanes : lanes;
  return {.lanes = lanes,
          .alignment = alignment,
          .first_phase = static_cast<int>(element_address(leader) & (alignment - 1)),
          .phase_step = static_cast<int>(leader.row_stride & (alignment - 1)),
          .width = leader.width};
}

Frame Frame::of_dense(const Rows& like) {
  return of({.width = like.width, .row_stride = like.count > 1 ? like.width : 0, .dtype = like.dtype});
}

int Frame::period() const { return alignment / phase_spacing(*this); }

Index Frame::packets() const {
  const int spacing = phase_spacing(*this);
  return ceil_div(width + alignment - spacing + (first_phase % spacing), lanes);
}

FramedRows Frame::frame(const Rows& input) const {
  // Where each row's first cut lies, as a start, a step between rows and an extra step between runs.
  const Index start = element_address(input) - first_phase;
  const Index row_step = input.count > 1 ? input.row_stride - phase_step : 0;
  const Index run_step = input.run_stride - (input.run_length * input.row_stride);
  const int chunk_lanes = kPacketBytes / size_of(input.dtype);
  FramedRows framed{.rows = input};
  framed.aligned = input.column_stride == 1 && ((start | row_step | run_step) & (chunk_lanes - 1)) == 0;
  if (framed.aligned && input.row_stride > 0 && run_step >= 0) {
    const Index margin = ceil_div(alignment, input.row_stride);
    framed.padded = {margin, input.count - margin};
  }
  return framed;
}

}  // namespace warpsmith
