#pragma once

// The lookup and its gradient, as passes that either backend runs. A pass takes a piece of a row at a time, through
// an `Access` of the backend's, which has:
//
//   kLanes                                        The columns in a piece.
//   Floats<kLanes> read(row, column, width)       With zeros past the width.
//   void write(row, column, width, values)
//
// The gradient is a sum over each run of equal sorted rows. So that a long run is not one thread's work, the sorted
// list is cut into chunks. One pass sums what each chunk holds of a run that began before it, and in the next the
// first entry of each run adds those carries to the entries in its own chunk.

#include "core/target.hpp"
#include "engram/streams.hpp"
#include "formats/array.hpp"

namespace warpsmith::engram {

struct LookupCall {
  StreamRows table;
  Vector rows;
  StreamRows out;
  Index table_rows = 0;
  Index count = 0;
  Index width = 0;
};

struct LookupGradientCall {
  StreamRows grad_out;
  Vector sorted_rows;
  Vector order;
  StreamRows grad_table;
  StreamRows carries;  ///< float32 [chunks, width].
  Index table_rows = 0;
  Index count = 0;
  Index width = 0;
  Index chunk = 0;
  bool compact = false;

  [[nodiscard]] WS_HOST_DEVICE int row(Index entry) const { return sorted_rows.at<int>(entry); }
  [[nodiscard]] WS_HOST_DEVICE bool starts_run(Index entry) const {
    return entry == 0 || row(entry - 1) != row(entry);
  }

  /// The end of the run that holds `entry`, or `limit`. Most runs are short, so the search gallops.
  [[nodiscard]] WS_HOST_DEVICE Index run_end(Index entry, Index limit) const {
    const int own = row(entry);
    Index step = 1;
    for (; entry + step < limit && row(entry + step) == own; step *= 2) entry += step;
    for (step /= 2; step > 0; step /= 2) {
      if (entry + step < limit && row(entry + step) == own) entry += step;
    }
    return entry + 1;
  }
};

/// Calls `body(line, column)` for each piece of `lines` rows.
template <class Access, class Body>
struct EachPiece {
  Body body;
  Index lines;

  [[nodiscard]] WS_HOST_DEVICE Index pieces() const { return ceil_div(body.call.width, Access::kLanes); }
  [[nodiscard]] Index count() const { return lines * pieces(); }

  WS_HOST_DEVICE void operator()(Index item) const {
    const Index line = item / pieces();
    body(line, (item - (line * pieces())) * Access::kLanes);
  }
};

template <class Access>
struct Gather {
  LookupCall call;

  WS_CALLS_EITHER_SIDE
  WS_HOST_DEVICE void operator()(Index entry, Index column) const {
    const int row = call.rows.at<int>(entry);
    Floats<Access::kLanes> values;
    for (float& value : values) value = NAN;
    if (row >= 0 && row < call.table_rows) values = Access::read(call.table.row(row), column, call.width);
    Access::write(call.out.row(entry), column, call.width, values);
  }
};

template <class Access>
struct RunSum {
  const LookupGradientCall& call;
  Index column;
  Floats<Access::kLanes> sum{};

  WS_CALLS_EITHER_SIDE
  WS_HOST_DEVICE void add(const Vector& row) {
    const auto values = Access::read(row, column, call.width);
    for (int lane = 0; lane < Access::kLanes; ++lane) sum[lane] += values[lane];
  }

  WS_HOST_DEVICE void add_entries(Index first, Index end) {
    for (Index entry = first; entry < end; ++entry) {
      const Index source = call.order.at<Index>(entry);
      if (source >= 0 && source < call.count) add(call.grad_out.row(source));
    }
  }
};

template <class Access>
struct SumCarries {
  LookupGradientCall call;

  WS_CALLS_EITHER_SIDE
  WS_HOST_DEVICE void operator()(Index chunk, Index column) const {
    const Index first = chunk * call.chunk;
    if (call.starts_run(first)) return;
    RunSum<Access> run{call, column};
    run.add_entries(first, call.run_end(first, lesser(first + call.chunk, call.count)));
    Access::write(call.carries.row(chunk), column, call.width, run.sum);
  }
};

template <class Access>
struct SumRuns {
  LookupGradientCall call;

  WS_CALLS_EITHER_SIDE
  WS_HOST_DEVICE void operator()(Index entry, Index column) const {
    const int row = call.row(entry);
    const bool leads = call.starts_run(entry) && row >= 0 && row < call.table_rows;
    if (!leads && !call.compact) return;
    RunSum<Access> run{call, column};
    if (leads) {
      const Index end = call.run_end(entry, call.count);
      Index chunk = (entry / call.chunk) + 1;
      run.add_entries(entry, lesser(end, chunk * call.chunk));
      for (; chunk * call.chunk < end; ++chunk) run.add(call.carries.row(chunk));
    }
    const Vector target = call.grad_table.row(call.compact ? entry : row);
    if (!call.compact) run.add(target);
    Access::write(target, column, call.width, run.sum);
  }
};

/// `Backend` is an Access with `run(pass, target)`.
template <class Backend>
void gather_rows(const LookupCall& call, const Target& target) {
  Backend::run(EachPiece<Backend, Gather<Backend>>{{call}, call.count}, target);
}

template <class Backend>
void sum_rows(const LookupGradientCall& call, const Target& target) {
  Backend::run(EachPiece<Backend, SumCarries<Backend>>{{call}, ceil_div(call.count, call.chunk)}, target);
  Backend::run(EachPiece<Backend, SumRuns<Backend>>{{call}, call.count}, target);
}

struct LookupKernels {
  void (*forward)(const LookupCall&, const Target&);
  void (*backward)(const LookupGradientCall&, const Target&);
};

extern const LookupKernels kLookupCuda;

}  // namespace warpsmith::engram
