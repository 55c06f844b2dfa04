// Neighbouring lanes share a head, with eight columns each. They take several heads of one token at a time, which
// have the same angles.

#include "device/column_sum.hpp"
#include "device/launch.cuh"
#include "rope/norm_rope.hpp"
#include "rope/turning.cuh"

namespace warpsmith {
namespace {

constexpr int kThreads = 256;
constexpr int kLanes = 8;
constexpr int kResidentBlocks = 2;

template <class T>
constexpr int kHeadsAtOnce = 8 / sizeof(T);

struct Plan {
  int head_threads;
  Index groups;  ///< A token's items. The heads of one are this far apart.
  Index items;
  bool aligned;  ///< Of the inputs.

  [[nodiscard]] WS_HOST_DEVICE int block_items() const { return kThreads / head_threads; }
};

template <class T>
class Item {
 public:
  using Columns = Packet<T, kLanes>;
  using Heads = cuda::std::array<Columns, kHeadsAtOnce<T>>;

  /// Threads past the last item stay, for the shuffles.
  __device__ __forceinline__ Item(const RopeCall& call, const Plan& plan, Index first)
      : call_(call), plan_(plan), batch_(first + (threadIdx.x / plan.head_threads)) {
    const bool exists = batch_ < plan.items;
    head_ = take_digit(batch_, plan.groups);
    token_ = take_digit(batch_, call.tokens);
    if (!exists) head_ = call.q.heads;
  }

  [[nodiscard]] __device__ __forceinline__ static int column(const Plan& plan) {
    return static_cast<int>(threadIdx.x & (plan.head_threads - 1)) * kLanes;
  }

  [[nodiscard]] __device__ __forceinline__ bool has(int nth) const {
    return head_ + (nth * plan_.groups) < call_.q.heads;
  }

  [[nodiscard]] __device__ __forceinline__ Heads load(const HeadTensor& tensor) const {
    Heads heads{};
#pragma unroll
    for (int nth = 0; nth < kHeadsAtOnce<T>; ++nth) {
      if (!has(nth)) continue;
      heads[nth] = plan_.aligned ? Columns::load(start(tensor, nth) + column(plan_))
                                 : Columns::gather(start(tensor, nth), tensor.column_stride, {column(plan_), 0});
    }
    return heads;
  }

  __device__ __forceinline__ void put(int nth, const Floats<kLanes>& values) const {
    if (has(nth)) store(start(call_.q.out, nth), Slice<kLanes>{column(plan_), 0}, values);
  }

  [[nodiscard]] __device__ __forceinline__ Angles<kLanes> angles() const {
    return Angles<kLanes>::load(call_, batch_, token_, column(plan_) & (call_.pairs - 1), has(0) && rotates());
  }

  [[nodiscard]] __device__ __forceinline__ Floats<kLanes> turned(const Angles<kLanes>& angles,
                                                                 const Columns& own) const {
    const Columns partner = from_partner_lane(own, static_cast<int>(call_.pairs) / kLanes);
    const float sign = column(plan_) < call_.pairs ? -call_.direction : call_.direction;
    return (rotates() ? angles.turned(own, partner, sign) : own).floats();
  }

  /// Over the head.
  [[nodiscard]] __device__ __forceinline__ float mean_product(const Floats<kLanes>& a,
                                                              const Floats<kLanes>& b) const {
    float sum = add_products(0.0F, a, b);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const float other = __shfl_xor_sync(kWholeWarp, sum, distance);
      sum += distance < plan_.head_threads ? other : 0.0F;
    }
    return sum * fast_reciprocal(static_cast<float>(plan_.head_threads * kLanes));
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool rotates() const { return column(plan_) < 2 * call_.pairs; }

  [[nodiscard]] __device__ __forceinline__ T* start(const HeadTensor& tensor, int nth) const {
    return static_cast<T*>(tensor.data) + tensor.offset(batch_, head_, token_) +
           (nth * plan_.groups * tensor.head_stride);
  }

  const RopeCall& call_;
  const Plan& plan_;
  Index batch_;
  Index head_;
  Index token_;
};

template <class T>
__device__ __forceinline__ Floats<kLanes> own_gains(const NormRopeCall& call, const Plan& plan) {
  Floats<kLanes> gains = load_columns(call.weight, Slice<kLanes>{Item<T>::column(plan), 0});
#pragma unroll
  for (float& gain : gains) gain = RmsNormRounding<T>{call.options}.gain(gain);
  return gains;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    norm_rope_kernel(const __grid_constant__ NormRopeCall call, const __grid_constant__ Plan plan) {
  const RmsNormRounding<T> rounding{call.options};
  const Item<T> item(call.rope, plan, Index{blockIdx.x} * plan.block_items());
  const auto heads = item.load(call.rope.q.in);
  const Angles<kLanes> angles = item.angles();
  const Floats<kLanes> gains = own_gains<T>(call, plan);
#pragma unroll
  for (int nth = 0; nth < kHeadsAtOnce<T>; ++nth) {
    Floats<kLanes> x = heads[nth].floats();
    const float rstd = rounding.rstd(item.mean_product(x, x));
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = rounding.weighed(x[lane] * rstd) * gains[lane];
    item.put(nth, item.turned(angles, Packet<T, kLanes>::rounded(x)));
  }
}

/// Sums each column over the block's threads, in a fixed order.
__device__ __forceinline__ void store_block_sums(const Floats<kLanes>& sums, int width, float* out) {
  __shared__ cuda::std::array<float, std::size_t{kThreads} * kLanes> all;
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) all[(threadIdx.x * kLanes) + lane] = sums[lane];
  __syncthreads();
  if (threadIdx.x >= width) return;
  float total = 0;
  for (unsigned at = threadIdx.x; at < all.size(); at += width) total += all[at];
  out[threadIdx.x] = total;
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    norm_rope_backward_kernel(const __grid_constant__ NormRopeCall call, const __grid_constant__ Plan plan) {
  const RmsNormRounding<T> rounding{call.options};
  const Floats<kLanes> gains = own_gains<T>(call, plan);
  Floats<kLanes> sums{};
  for (Index block = blockIdx.x; block * plan.block_items() < plan.items; block += gridDim.x) {
    const Item<T> item(call.rope, plan, block * plan.block_items());
    const auto inputs = item.load(call.rope.q.in);
    const auto upstream = item.load(call.grad_y);
    const Angles<kLanes> angles = item.angles();
#pragma unroll
    for (int nth = 0; nth < kHeadsAtOnce<T>; ++nth) {
      Floats<kLanes> x = inputs[nth].floats();
      Floats<kLanes> gradient = item.turned(angles, upstream[nth]);
      const float rstd = rounding.rstd(item.mean_product(x, x));
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        x[lane] *= rstd;
        if (item.has(nth)) sums[lane] += gradient[lane] * rounding.weighed(x[lane]);
        gradient[lane] *= gains[lane];
      }
      const float projection = item.mean_product(gradient, x);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) gradient[lane] = rstd * (gradient[lane] - (x[lane] * projection));
      item.put(nth, gradient);
    }
  }
  const auto width = static_cast<int>(call.rope.head_width);
  store_block_sums(sums, width, call.partial_sums + (Index{blockIdx.x} * width));
}

template <class T>
Plan plan_for(const RopeCall& call, bool aligned) {
  const Index groups = ceil_div(call.q.heads, kHeadsAtOnce<T>);
  return {static_cast<int>(call.head_width) / kLanes, groups, groups * call.tokens * call.batches,
          aligned && in_packets(call.q.in, kLanesOf<T>)};
}

void forward(const NormRopeCall& call, const Target& target) {
  with_float_type(call.rope.q.in.dtype, [&]<class T>(T) {
    const Plan plan = plan_for<T>(call.rope, true);
    launch<norm_rope_kernel<T>>(target, {ceil_div(plan.items, plan.block_items()), kThreads}, call, plan);
  });
}

void backward(const NormRopeCall& call, const Target& target) {
  with_float_type(call.rope.q.in.dtype, [&]<class T>(T) {
    const Plan plan = plan_for<T>(call.rope, in_packets(call.grad_y, kLanesOf<T>));
    const Index blocks = std::min({ceil_div(plan.items, plan.block_items()),
                                   Index{target.device.sm_count} * kResidentBlocks, kMostNormRopeParts});
    launch<norm_rope_backward_kernel<T>>(target, {blocks, kThreads}, call, plan);
    if (call.grad_weight)
      launch_column_sum(target, call.partial_sums, blocks, call.rope.head_width, call.grad_weight);
  });
}

}  // namespace

const NormRopeKernels kNormRopeCuda{forward, backward};

}  // namespace warpsmith
