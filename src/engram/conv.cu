// Tokens that are `dilation` apart form a chain, along which the filter's window slides by one. With the chains
// laid end to end, a thread takes a strand of that order for one piece of one stream's columns, and keeps the
// filter and the window in registers. It starts a window early, and backward it goes on for a window more, to
// finish the gradients of its last tokens.

#include "device/column_sum.hpp"
#include "device/launch.cuh"
#include "engram/access.cuh"
#include "engram/conv.hpp"
#include "formats/fast_math.hpp"

namespace warpsmith::engram {
namespace {

constexpr int kThreads = 128;
constexpr int kForwardBlocks = 4;  // On an SM, as registers allow.
constexpr int kBackwardBlocks = 2;
constexpr int kForwardSteps = 32;
constexpr int kPrefetchSteps = 3;
constexpr int kReach = kEngramMaxTaps - 1;

struct ConvPlan {
  Index pieces = 0;  ///< Of one row.
  Index column_blocks = 0;
  int threads = 0;
  int steps = 0;  ///< Tokens in a strand.
  Index strands = 0;

  explicit ConvPlan(const Extent& extent)
      : pieces(ceil_div(extent.width, kPieceLanes)),
        column_blocks(ceil_div(pieces * extent.streams, kThreads)),
        threads(static_cast<int>(lesser(round_up(pieces * extent.streams, kWarpSize), kThreads))) {}

  void cut(Index tokens, Index wanted_steps) {
    steps = static_cast<int>(std::clamp<Index>(wanted_steps, 16, 1 << 20));
    strands = ceil_div(tokens, steps);
  }

  [[nodiscard]] LaunchShape shape() const { return {strands * column_blocks, threads}; }
};

/// A place in the order of the chains.
struct Cursor {
  Index token;
  int chain;

  static __device__ __forceinline__ Cursor at(const ConvInputs& call, Index place) {
    const Index length = call.extent.tokens / call.dilation;
    const Index longer = call.extent.tokens - (length * call.dilation);  // These chains have one token more.
    const Index chain = place < longer * (length + 1) ? place / (length + 1) : (place - longer) / length;
    return {((place - (chain * length) - lesser(chain, longer)) * call.dilation) + chain, static_cast<int>(chain)};
  }

  __device__ __forceinline__ void advance(const ConvInputs& call) {
    token += call.dilation;
    if (token >= call.extent.tokens) token = ++chain;
  }
};

/// A thread's way along its strand, whose own steps are [0, length). It reads v and `other` a step ahead.
template <class Access>
class Walk {
  struct Loaded {
    Access::Raw v;
    Access::State::Raw other;
    float gate;
    float inverse_rms;
    int depth;
  };

 public:
  Index strand;
  Index stream;
  Piece piece;
  int length;
  int first;                             ///< Negative where the window starts before the strand.
  int end;                               ///< Of the steps that have a token.
  array<Values, kEngramMaxTaps> filter;  ///< By steps back, as is the window.
  array<Values, kEngramMaxTaps> window{};
  int reach = -1;  ///< How many steps back the filter sees.
  Index token = 0;
  Loaded now;

  __device__ __forceinline__ Walk(const ConvInputs& call, const ConvPlan& plan, const StreamRows& other,
                                  int overrun)
      : strand(blockIdx.x / static_cast<unsigned>(plan.column_blocks)), call_(call), other_(other) {
    const Index item = ((blockIdx.x - (strand * plan.column_blocks)) * kThreads) + threadIdx.x;
    stream = lesser(item / plan.pieces, call.extent.streams - 1);
    piece = {(item - (stream * plan.pieces)) * kPieceLanes, call.extent.width};
    const Index start = strand * plan.steps;
    length = static_cast<int>(lesser(call.extent.tokens - start, plan.steps));
    first = -static_cast<int>(lesser(start, kReach));
    end = static_cast<int>(lesser(call.extent.tokens - start, length + overrun));
    cursor_ = Cursor::at(call, start + first);
#pragma unroll
    for (int back = 0; back <= kReach; ++back) {
      filter[back] =
          back < call.taps ? Access::weights(call.filter, call.taps - 1 - back, stream, piece) : Values{};
    }
    load(first);
  }

  /// Moves to `step`, which must be the next, and below `end`. Returns its v.
  __device__ __forceinline__ Values enter(int step) {
    now = next_;
    token = cursor_.token;
    const bool continues = now.depth >= call_.dilation && token >= call_.dilation;
    reach = continues ? lesser(reach + 1, static_cast<int>(call_.taps) - 1) : 0;
    cursor_.advance(call_);
    if (step + 1 < end) load(step + 1);

#pragma unroll
    for (int back = kReach; back > 0; --back) window[back] = window[back - 1];
    const Values v = Access::floats(now.v);
    const float scale = now.gate * now.inverse_rms;
    each_lane([&](int lane) { window[0][lane] = __fmul_rn(scale, v[lane]); });
    return v;
  }

  /// Calls `body(back, lane)` for each tap that is within the document.
  template <class Body>
  __device__ __forceinline__ void each_tap(const Body& body) const {
#pragma unroll
    for (int back = 0; back <= kReach; ++back) {
      if (back == 0 || back <= reach) each_lane([&](int lane) { body(back, lane); });
    }
  }

  [[nodiscard]] __device__ __forceinline__ Values convolved() const {
    Values c{};
    each_tap([&](int back, int lane) { c[lane] = fmaf(filter[back][lane], window[back][lane], c[lane]); });
    return c;
  }

 private:
  __device__ __forceinline__ void load(int step) {
    const Index place = cursor_.token;
    const Index index = (place * call_.extent.streams) + stream;
    next_.gate = call_.statistics[index].gate;
    next_.inverse_rms = call_.inverse_rms[index];
    next_.depth = call_.depth[place];
    next_.v = Access::load(call_.v, place, 0, piece);
    if (step >= 0) next_.other = Access::State::load(other_, place, stream, piece);
    const Index later = place + (kPrefetchSteps * call_.dilation);
    if (step + kPrefetchSteps >= end || later >= call_.extent.tokens) return;
    Access::prefetch(call_.v, later, 0, piece);
    if (step + kPrefetchSteps >= 0) Access::State::prefetch(other_, later, stream, piece);
  }

  const ConvInputs& call_;
  const StreamRows& other_;
  Cursor cursor_{};
  Loaded next_{};
};

/// Calls `body(step)` for steps in [first, end). Unrolled by the window's length, its sliding moves no registers.
template <class Access, class Body>
__device__ __forceinline__ void each_step(int first, int end, const Body& body) {
  constexpr int kUnrolled = Access::kTuned ? kEngramMaxTaps : 1;
#pragma unroll 1
  for (int step = first;; step += kUnrolled) {
#pragma unroll
    for (int i = 0; i < kUnrolled; ++i) {
      if (step + i >= end) return;
      body(step + i);
    }
  }
}

template <class Access>
__global__ void __launch_bounds__(kThreads, Access::kTuned ? kForwardBlocks : 1)
    forward_kernel(const __grid_constant__ ConvCall call, const __grid_constant__ ConvPlan plan) {
  Walk<Access> walk(call, plan, call.x, 0);
  each_step<Access>(walk.first, walk.end, [&](int step) {
    const Values v = walk.enter(step);
    if (step < 0) return;
    const Values c = walk.convolved();
    Values y = Access::State::floats(walk.now.other);
    each_lane(
        [&](int lane) { y[lane] = fmaf(c[lane], fast_sigmoid(c[lane]), fmaf(walk.now.gate, v[lane], y[lane])); });
    Access::State::store(call.y, walk.token, walk.stream, walk.piece, y);
  });
}

void forward(const ConvCall& call, const Target& target) {
  ConvPlan plan(call.extent);
  plan.cut(call.extent.tokens, kForwardSteps);
  with_access(call.extent.width, call.filter, {call.v}, {call.x, call.y},
              [&]<class Access>(Access) { launch<forward_kernel<Access>>(target, plan.shape(), call, plan); });
}

// Each strand leaves partial sums for the filter, so there are no more than fill the card once.
ConvPlan plan_backward(const Extent& extent, const DeviceInfo& device) {
  ConvPlan plan(extent);
  const Index blocks = Index{device.sm_count} * kBackwardBlocks * (kThreads / plan.threads);
  plan.cut(extent.tokens, ceil_div(extent.tokens, greater(blocks / plan.column_blocks, 1)));
  return plan;
}

Index workspace_bytes(const ConvInputs& call, const Target& target) {
  return plan_backward(call.extent, target.device).strands * call.taps * call.extent.channels() *
         Index{sizeof(float)};
}

template <class Access>
__global__ void __launch_bounds__(kThreads, Access::kTuned ? kBackwardBlocks : 1)
    backward_kernel(const __grid_constant__ ConvGradientCall call, const __grid_constant__ ConvPlan plan) {
  Walk<Access> walk(call, plan, call.grad_y, kReach);
  Cursor finished = Cursor::at(call, walk.strand * plan.steps);
  array<Values, kEngramMaxTaps> grad_filter{};
  array<Values, kEngramMaxTaps> grad_window{};
  const auto finish = [&](int step) {
    if (step >= kReach) {
      Access::store(call.grad_normed, finished.token, walk.stream, walk.piece, grad_window[kReach]);
      finished.advance(call);
    }
#pragma unroll
    for (int back = kReach; back > 0; --back) grad_window[back] = grad_window[back - 1];
    grad_window[0] = {};
  };
#pragma unroll 1
  for (int step = walk.first; step < 0; ++step) walk.enter(step);
  each_step<Access>(0, walk.end, [&](int step) {
    walk.enter(step);
    const Values c = walk.convolved();
    Values grad_c = Access::State::floats(walk.now.other);
    each_lane([&](int lane) { grad_c[lane] *= silu_slope(c[lane], fast_sigmoid(c[lane])); });
    walk.each_tap([&](int back, int lane) {
      grad_window[back][lane] = fmaf(grad_c[lane], walk.filter[back][lane], grad_window[back][lane]);
    });
    if (step < walk.length) {
      walk.each_tap([&](int back, int lane) {
        grad_filter[back][lane] = fmaf(grad_c[lane], walk.window[back][lane], grad_filter[back][lane]);
      });
    }
    finish(step);
  });
#pragma unroll 1
  for (int step = walk.end; step < walk.length + kReach; ++step) finish(step);

  if (!walk.piece.exists()) return;
#pragma unroll
  for (int back = 0; back <= kReach; ++back) {
    const Index row = (((walk.strand * call.taps) + call.taps - 1 - back) * call.extent.streams) + walk.stream;
    float* partial = static_cast<float*>(call.workspace) + (row * call.extent.width);
    if (back < call.taps) store(partial, walk.piece.slice(), grad_filter[back]);
  }
}

void backward(const ConvGradientCall& call, const Target& target) {
  const ConvPlan plan = plan_backward(call.extent, target.device);
  with_access(call.extent.width, call.filter, {call.v, call.grad_normed}, {call.grad_y},
              [&]<class Access>(Access) { launch<backward_kernel<Access>>(target, plan.shape(), call, plan); });
  launch_column_sum(target, static_cast<float*>(call.workspace), plan.strands, call.taps * call.extent.channels(),
                    {call.grad_filter, 1});
}

}  // namespace

const ConvKernels kConvCuda{forward, workspace_bytes, backward};

}  // namespace warpsmith::engram
