#pragma once

// The backward pass: one kernel owns query tiles and one owns key tiles. Both recompute the scores, which costs
// seven products in the place of five, but no sum crosses blocks, so there are no atomics and no FP32 buffers.
//
// A warpgroup's own chain of waits sets the speed, so each step opens the next while its last product runs.

#include "attention/sm90/masking.cuh"
#include "attention/sm90/scores.cuh"

namespace warpsmith::attention {

template <class T, Tiling Tiles>
class QueryGradient {
 public:
  __device__ __forceinline__ QueryGradient(Worker<Tiles>& worker, const Logits& logits)
      : worker_(worker), call_(worker.call), block_(worker.block), logits_(logits) {}

  __device__ __forceinline__ void run() {
    for (open_step(); !step_.is(Step::kDone);) {
      resident_ = worker_.residents.acquire();
      seat_ = worker_.seat(resident_);
      take_statistics();
      grad_q_ = {};
      for (bool last = false; !last;) {
        last = step_.is(Step::kLast);
        add_step();
      }
      store_statistics();
      if constexpr (kRunsAhead) await_gradient();
      write_result<T, Tiles>(grad_q_, {call_.scale, call_.scale}, worker_.resident(resident_).leading, seat_,
                             {call_.grad_q, call_.mask.queries, call_.qk_size});
      worker_.after_results(resident_);
    }
    // The last step's loads must land before the block exits.
    worker_.residents.acquire();
    worker_.trailing.acquire();
  }

 private:
  /// Whether a step starts its scores behind the last step's product, which holds one more stage of keys.
  static constexpr bool kRunsAhead = Tiles.leading_stages > 2;

  __device__ __forceinline__ void open_step() {
    keys_ = worker_.leading.acquire();
    step_ = worker_.step(keys_);
  }

  __device__ __forceinline__ void release_summed_keys() {
    if (summed_keys_ >= 0) worker_.leading.release(summed_keys_);
    summed_keys_ = -1;
  }

  __device__ __forceinline__ void await_gradient() {
    await_products<0>(grad_q_);
    release_summed_keys();
  }

  __device__ __forceinline__ void skip_trailing(int slots) {
#pragma unroll 1
    for (int slot = 0; slot < slots; ++slot) worker_.trailing.release(worker_.trailing.acquire());
  }

  /// grad_out · out for the thread's rows, as the diagonal of their product.
  __device__ __forceinline__ void take_deltas() {
    const int slots_before = worker_.group / Tiles.tiles_in_step();
    skip_trailing(slots_before);
    const int outs = worker_.trailing.acquire();
    Accumulator<kTile> products;
    start_scores<T>(products, worker_.resident(resident_).trailing, block_.trailing[outs], true,
                    worker_.group % Tiles.tiles_in_step() * kTile);
    await_products<0>(products);
    worker_.trailing.release(outs);
    skip_trailing(Block<Tiles>::kOutSlots - 1 - slots_before);
    ByRow<float> own{};
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) {
      if (i / 4 % 2 == half_of(i) && column_of(i) == row_of(half_of(i))) own[half_of(i)] = products[i];
    }
    deltas_ = {LaneGroup<4>{}.sum(own[0]), LaneGroup<4>{}.sum(own[1])};
  }

  __device__ __forceinline__ void take_statistics() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = seat_.token + row_of(half);
      lse_[half] = query < call_.mask.queries ? call_.lse_at(seat_.batch, seat_.head, query) : INFINITY;
    }
    take_deltas();
    lse_ = {base_two(lse_[0]), base_two(lse_[1])};
    has_huge_ = in_any_lane(is_huge(lse_[0]) || is_huge(lse_[1]));
    if (has_huge_) call_.counters->has_huge_scores = 1;
    residuals_ = {};
  }

  /// For the key gradients, which sum the deltas' errors over many queries. The gradients of a query's scores and
  /// sink add up to 0, so what is left over is the error that its delta has from the output's rounding.
  __device__ __forceinline__ void store_statistics() {
    const ByRow<float> residuals{LaneGroup<4>{}.sum(residuals_[0]), LaneGroup<4>{}.sum(residuals_[1])};
    const int half = lane_index() % 4;
    if (seat_.token >= call_.mask.queries || half >= 2) return;
    const int query = seat_.token + row_of(half);
    const float lse = half == 0 ? lse_[0] : lse_[1];
    const float delta = half == 0 ? deltas_[0] : deltas_[1];
    const float residual = half == 0 ? residuals[0] : residuals[1];
    const float of_sink = -fast_exp2(rounded_product(call_.sink(seat_.head), kLog2E) - lse) * delta;
    QueryStatistics& statistics = call_.statistics_at(seat_.batch, seat_.head, query);
    statistics.lse[query % 2] = lse;
    // Times a cap's slopes, the gradients have no known sum.
    statistics.delta[query % 2] = delta + (logits_.has_cap() ? 0 : residual + of_sink);
  }

  __device__ __forceinline__ void add_step() {
    const int keys = keys_;
    Accumulator<Tiles.step> scores;
    start_scores<T>(scores, worker_.resident(resident_).leading, block_.leading[keys], true);
    const int values = worker_.trailing.acquire();
    Accumulator<Tiles.step> grad_weights;
    start_scores<T>(grad_weights, worker_.resident(resident_).trailing, block_.trailing[values], true);
    const bool masked = step_.is(Step::kMasked << worker_.group);
    SeenBits<Tiles.step> seen;
    if (masked) seen = seen_keys(block_.notes[values], seat_.token);
    await_products<1>(scores);
    if constexpr (kRunsAhead) release_summed_keys();
    if (masked) hide_unseen(scores, seen);
    recompute_probabilities(
        scores, logits_, has_huge_ || step_.is(Step::kCareful),
        [&](int i) { return float2{lse_[half_of(i)], lse_[half_of(i)]}; },
        [](int /*i*/, float /*low*/, float /*high*/) {});
    fence(scores);
    await_products<0>(grad_weights);
    worker_.trailing.release(values);
#pragma unroll
    for (int i = 0; i < Tiles.step / 2; ++i) grad_weights[i] -= deltas_[half_of(i)];
    Fragments<Tiles.step> grad_scores = weighted<T>(scores, grad_weights);
    start_weighted_sum<T>(grad_q_, grad_scores, block_.leading[keys]);
#pragma unroll
    for (int i = 0; i < Tiles.step / 2; ++i) residuals_[half_of(i)] += scores[i] * grad_weights[i];
    worker_.after_scores(step_, resident_);
    open_step();
    summed_keys_ = keys;
    if constexpr (!kRunsAhead) await_gradient();
  }

  Worker<Tiles>& worker_;
  const Call& call_;
  const Block<Tiles>& block_;
  const Logits& logits_;
  Step step_{};
  int keys_ = 0;          ///< Slots of the rings.
  int summed_keys_ = -1;  ///< The one that the gradient's product may still be reading.
  int resident_ = 0;
  Seat seat_{};
  bool has_huge_ = false;
  ByRow<float> lse_{};
  ByRow<float> deltas_{};
  ByRow<float> residuals_{};  ///< The lane's sums of the scores' gradients.
  Accumulator<Tiles.qk_size> grad_q_{};
};

/// Scores are transposed here, so that probabilities and their gradients come out as left operands. Wide heads have
/// registers for only one of the two gradients at a time.
template <class T, Tiling Tiles>
class KeyGradients {
 public:
  __device__ __forceinline__ KeyGradients(Worker<Tiles>& worker, const Logits& logits)
      : worker_(worker), call_(worker.call), block_(worker.block), logits_(logits) {}

  __device__ __forceinline__ void run() {
    for (open_step(); !next_.step.is(Step::kDone);) {
      resident_ = worker_.residents.acquire();
      seat_ = worker_.seat(resident_);
      grad_k_ = {};
      grad_v_ = {};
      for (bool last = false; !last;) {
        const Stage stage = next_;
        last = stage.step.is(Step::kLast);
        if (stage.step.is(Step::kIdle << worker_.group)) {
          release_the_rest(stage);
          open_step();
        } else {
          add_step(stage);
        }
        worker_.leading.release(stage.queries);
      }
      write_results();
    }
    worker_.residents.acquire();  // The last step's loads must land before the block exits.
  }

 private:
  static constexpr bool kOfKeys = Tiles.role != Role::kValueGradient;
  static constexpr bool kOfValues = Tiles.role != Role::kKeyGradient;
  static_assert(!kOfValues || Tiles.trailing_stages > 1, "the next step opens while this one holds its slots");

  /// A step, and its slots in the rings.
  struct Stage {
    Step step;
    int queries;
    int grad_outs;
  };

  /// Of the queries of element i and the next.
  [[nodiscard]] __device__ __forceinline__ const QueryStatistics& statistics_in(const Stage& stage, int i) const {
    return block_.notes[stage.grad_outs][(i / 4 * 4) + (lane_index() % 4)];
  }

  /// Shared memory answers slowly while the scores' products read it, so the statistics are fetched before those.
  __device__ __forceinline__ void open_step() {
    next_.queries = worker_.leading.acquire();
    next_.grad_outs = worker_.trailing.acquire();
#pragma unroll
    for (int i = 0; i < kTile / 2; i += 4) statistics_[i / 4] = statistics_in(next_, i);
    next_.step = worker_.step(next_.queries);
  }

  /// The keys' gradient still reads the leading operand.
  __device__ __forceinline__ void release_the_rest(const Stage& stage) const {
    worker_.trailing.release(stage.grad_outs);
    worker_.after_scores(stage.step, resident_);
  }

  __device__ __forceinline__ void add_step(const Stage& stage) {
    const auto& resident = worker_.resident(resident_);
    const auto& q = block_.leading[stage.queries];
    const auto& grad_out = block_.trailing[stage.grad_outs];
    Accumulator<kTile> scores;
    Accumulator<kTile> grad_weights;
    if constexpr (kOfKeys) {
      // Starting from -delta frees the deltas' registers for the weights.
#pragma unroll
      for (int i = 0; i < kTile / 2; ++i) grad_weights[i] = -statistics_[i / 4].delta[i % 2];
      fence(grad_weights);
    }
    start_scores<T>(scores, resident.leading, q, true);
    if constexpr (kOfKeys) start_scores<T>(grad_weights, resident.trailing, grad_out, false);
    const bool masked = stage.step.is(Step::kMasked << worker_.group);
    SeenBits<kTile> seen;
    if (masked) seen = seen_queries(call_.mask.bounds_of(seat_.batch) + seat_.token, stage.step.token);
    await_products<kOfKeys ? 1 : 0>(scores);
    if (masked) hide_unseen(scores, seen);
    Fragments<kTile> weights;
    recompute_probabilities(
        scores, logits_, stage.step.is(Step::kCareful),
        [&](int i) {  // Three warpgroups have no registers to keep them in.
          const QueryStatistics& pair = Tiles.warpgroups == 2 ? statistics_[i / 4] : statistics_in(stage, i);
          return float2{pair.lse[0], pair.lse[1]};
        },
        [&](int i, float low, float high) { weights[i / 2] = pack<T>(low, high); });
    if constexpr (kOfValues) start_weighted_sum<T>(grad_v_, weights, grad_out);

    Fragments<kTile> grad_scores;
    if constexpr (kOfKeys) {
      await_products<kOfValues ? 1 : 0>(grad_weights);
      if constexpr (!kOfValues) release_the_rest(stage);
      grad_scores = weighted<T>(scores, grad_weights);
      start_weighted_sum<T>(grad_k_, grad_scores, q);
    }
    open_step();
    if constexpr (kOfKeys) await_products<0>(grad_k_, grad_scores);
    if constexpr (kOfValues) {
      await_products<0>(grad_v_, weights);
      release_the_rest(stage);
    }
  }

  __device__ __forceinline__ void write_results() {
    auto& resident = worker_.resident(resident_);
    const Destination grad_v{call_.grad_v, call_.mask.keys, call_.v_size};
    if constexpr (kOfKeys) {
      write_result<T, Tiles>(grad_k_, {call_.scale, call_.scale}, resident.leading, seat_,
                             {call_.grad_k, call_.mask.keys, call_.qk_size});
      if constexpr (kOfValues) write_result<T, Tiles>(grad_v_, {1, 1}, resident.trailing, seat_, grad_v);
    } else {
      write_result<T, Tiles>(grad_v_, {1, 1}, resident.leading, seat_, grad_v);
    }
    worker_.after_results(resident_);
  }

  Worker<Tiles>& worker_;
  const Call& call_;
  const Block<Tiles>& block_;
  const Logits& logits_;
  Stage next_{};
  int resident_ = 0;
  Seat seat_{};
  cuda::std::array<QueryStatistics, kTile / 8> statistics_{};
  Accumulator<Tiles.qk_size> grad_k_{};
  Accumulator<Tiles.v_size> grad_v_{};
};

}  // namespace warpsmith::attention
