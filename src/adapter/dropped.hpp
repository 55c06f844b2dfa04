#pragma once

// Dropout, and the products under it, as passes that any backend can run.

#include "formats/aligned_array.hpp"
#include "formats/matrix.hpp"
#include "formats/philox.hpp"
#include "warpsmith/adapter.hpp"

namespace warpsmith::adapter {

/// One draw decides this many columns, and ranks are padded to as many.
inline constexpr int kRun = 8;
inline constexpr int kMostInCall = 4;

/// One adapter.
struct Term {
  int first_rank = 0;
  int end_rank = 0;
  std::uint32_t threshold = 0;
  float scale = 1;
  std::uint64_t stream = 0;
};

/// The draws of one adapter.
class Mask {
 public:
  WS_HOST_DEVICE Mask(const Vector& state, const Term& term, Index columns)
      : key_(state.at<std::uint64_t>(0)),
        subsequence_(state.at<std::uint64_t>(1) + term.stream),
        runs_in_row_(ceil_div(columns, kRun)),
        threshold_(term.threshold) {}

  /// For a run of columns: 16 bits for each, which are set if it is kept.
  [[nodiscard]] WS_HOST_DEVICE Words<4> kept(Index row, Index run) const {
    Words<4> words = philox_draw(key_, subsequence_, (row * runs_in_row_) + run);
#pragma unroll
    for (std::uint32_t& word : words) {
      word = ((word & 0xFFFFU) >= threshold_ ? 0xFFFFU : 0) | (word >> 16U >= threshold_ ? 0xFFFF0000U : 0);
    }
    return words;
  }

  [[nodiscard]] WS_HOST_DEVICE static float apply(const Words<4>& kept, int column, float value) {
    return ((kept[column / 2] >> (16 * (column % 2))) & 1U) != 0 ? value : 0.0F;
  }

 private:
  std::uint64_t key_;
  std::uint64_t subsequence_;
  Index runs_in_row_;
  std::uint32_t threshold_;
};

struct DropoutCall {
  Matrix x;
  Matrix out;
  Vector state;
  Term term;
  bool accumulate = false;
  bool in_vectors = false;  ///< Each item's elements are one aligned run in both matrices.

  [[nodiscard]] WS_HOST_DEVICE Index runs() const { return ceil_div(x.columns, kRun); }
  [[nodiscard]] Index count() const { return x.rows * runs(); }

  WS_HOST_DEVICE void operator()(Index index) const {
    const Index row = index / runs();
    const Index first = index % runs() * kRun;
    const Words<4> kept = Mask(state, term, x.columns).kept(row, index % runs());
    with_float_type(x.dtype, [&]<class T>(T) {
      const auto apply = [&](int i, T value, T& result) {
        const float dropped = Mask::apply(kept, i, to_float(value) * term.scale);
        result = from_float<T>(accumulate ? to_float(result) + round_to<T>(dropped) : dropped);
      };
      if (!in_vectors) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          if (first + i < x.columns) apply(i, x.at<T>(row, first + i), out.at<T>(row, first + i));
        }
        return;
      }
      using Run = AlignedArray<T, kRun>;
      const Run values = reinterpret_cast<const Run&>(x.at<T>(row, first));
      Run& place = reinterpret_cast<Run&>(out.at<T>(row, first));
      Run results = accumulate ? place : values;
#pragma unroll
      for (int i = 0; i < kRun; ++i) apply(i, values[i], results[i]);
      place = results;
    });
  }
};

struct DroppedCall {
  DroppedResult result = DroppedResult::kThin;
  Matrix wide;
  Matrix thin;
  Matrix factor;
  Vector state;
  array<Term, kMostInCall> terms{};
  int term_count = 0;
  int first_rank = 0;  ///< A wide result has the terms of the ranks before this one already.
  int end_rank = 0;

  [[nodiscard]] WS_HOST_DEVICE Index runs() const { return ceil_div(wide.columns, kRun); }
  [[nodiscard]] WS_HOST_DEVICE int rank_runs() const { return (end_rank - first_rank) / kRun; }

  /// Each item is a run of the result, or for a factor a run of each of kRun ranks.
  [[nodiscard]] Index count() const {
    if (result == DroppedResult::kWide) return wide.rows * runs();
    return rank_runs() * (result == DroppedResult::kThin ? wide.rows : runs());
  }

  /// The length of the sums.
  [[nodiscard]] Index depth() const {
    if (result == DroppedResult::kWide) return end_rank - first_rank;
    return result == DroppedResult::kThin ? wide.columns : wide.rows;
  }

  WS_HOST_DEVICE void operator()(Index index) const {
    with_float_type(wide.dtype, [&]<class T>(T) {
      if (result == DroppedResult::kWide) return write_wide<T>(index / runs(), index % runs());
      const int rank = first_rank + (static_cast<int>(index % rank_runs()) * kRun);
      const Term* term = terms.data();
      while (rank >= term->end_rank) ++term;
      if (result == DroppedResult::kThin) return write_thin<T>(index / rank_runs(), rank, *term);
      write_factor<T>(rank, index / rank_runs(), *term);
    });
  }

 private:
  /// One thread's sums are long, and in FP32 would be less accurate than a blocked product's.
  using Sums = array<double, kRun>;

  /// Zeros follow the last column.
  template <class T>
  WS_HOST_DEVICE static Floats<kRun> run_of(const Matrix& matrix, Index row, Index run) {
    Floats<kRun> values{};
    for (int i = 0; i < kRun; ++i) {
      if ((run * kRun) + i < matrix.columns) values[i] = to_float(matrix.at<T>(row, (run * kRun) + i));
    }
    return values;
  }

  WS_HOST_DEVICE static void store_run(const Matrix& matrix, Index row, Index run, const Sums& values,
                                       float scale) {
    for (int i = 0; i < kRun; ++i) {
      if ((run * kRun) + i < matrix.columns)
        matrix.set_number(row, (run * kRun) + i, static_cast<float>(values[i] * scale));
    }
  }

  template <class T>
  [[nodiscard]] WS_HOST_DEVICE Floats<kRun> dropped_run(const Mask& mask, Index row, Index run) const {
    Floats<kRun> values = run_of<T>(wide, row, run);
    const Words<4> kept = mask.kept(row, run);
    for (int i = 0; i < kRun; ++i) values[i] = Mask::apply(kept, i, values[i]);
    return values;
  }

  template <class T>
  WS_HOST_DEVICE void write_thin(Index row, int rank, const Term& term) const {
    const Mask mask(state, term, wide.columns);
    Sums sums{};
    for (Index run = 0; run < runs(); ++run) {
      const Floats<kRun> values = dropped_run<T>(mask, row, run);
      for (int r = 0; r < kRun; ++r) {
        const Floats<kRun> weights = run_of<T>(factor, rank + r, run);
        float dot = 0;
        for (int i = 0; i < kRun; ++i) dot += values[i] * weights[i];
        sums[r] += dot;
      }
    }
    store_run(thin, row, rank / kRun, sums, term.scale);
  }

  template <class T>
  WS_HOST_DEVICE void write_factor(int rank, Index run, const Term& term) const {
    const Mask mask(state, term, wide.columns);
    array<Sums, kRun> sums{};
    for (Index row = 0; row < wide.rows; ++row) {
      const Floats<kRun> values = dropped_run<T>(mask, row, run);
      const Floats<kRun> weights = run_of<T>(thin, row, rank / kRun);
      for (int r = 0; r < kRun; ++r) {
        for (int i = 0; i < kRun; ++i) sums[r][i] += weights[r] * values[i];
      }
    }
    for (int r = 0; r < kRun; ++r) store_run(factor, rank + r, run, sums[r], term.scale);
  }

  template <class T>
  WS_HOST_DEVICE void write_wide(Index row, Index run) const {
    const Floats<kRun> earlier = first_rank > 0 ? run_of<T>(wide, row, run) : Floats<kRun>{};
    Sums total{};
    for (int i = 0; i < kRun; ++i) total[i] = earlier[i];
    for (const Term* term = terms.data(); term != terms.data() + term_count; ++term) {
      Sums sums{};
      for (int rank = term->first_rank; rank < term->end_rank; ++rank) {
        const float weight = to_float(thin.at<T>(row, rank));
        const Floats<kRun> values = run_of<T>(factor, rank, run);
        for (int i = 0; i < kRun; ++i) sums[i] += weight * values[i];
      }
      const Words<4> kept = Mask(state, *term, wide.columns).kept(row, run);
      for (int i = 0; i < kRun; ++i) total[i] += Mask::apply(kept, i, static_cast<float>(sums[i] * term->scale));
    }
    store_run(wide, row, run, total, 1);
  }
};

}  // namespace warpsmith::adapter
