#include "device/launch.cuh"
#include "rope/turning.cuh"

namespace warpsmith {
namespace {

constexpr int kThreads = 256;
constexpr int kHeadsPerThread = 4;

// A thread takes `Lanes` columns, an item, of several heads of one token. Its heads are `groups` apart, so that
// neighbouring threads take neighbouring heads.
struct Items {
  Index paired;  // The items of half of a head's rotated columns.
  Index per_head;
  Index q_groups;
  Index k_groups;
  Index per_token;
  Index count;
};

// Where a thread finds the other half of its pairs.
enum class Partner : std::uint8_t {
  kLoaded,   // It loads and stores both halves.
  kShuffled  // Another lane has it. Heads of 64 then go in whole 128-byte lines.
};

// One element, with the interface of a Packet, for layouts that packets do not fit.
template <class T>
struct Single {
  T value;

  static __device__ __forceinline__ Single rounded(const Floats<1>& values) { return {from_float<T>(values[0])}; }
  [[nodiscard]] __device__ __forceinline__ Floats<1> floats() const { return {to_float(value)}; }
};

template <class T, int Lanes>
struct Access {
  using Type = Packet<T, Lanes>;
};

template <class T>
struct Access<T, 1> {
  using Type = Single<T>;
};

template <class T, int Lanes, Partner Other>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): the branches are predicates on one straight path.
__global__ void __launch_bounds__(kThreads) rope_kernel(const __grid_constant__ RopeCall call, const Items items) {
  using Columns = Access<T, Lanes>::Type;
  constexpr bool kShuffles = Other == Partner::kShuffled;
  Index batch = (Index{blockIdx.x} * kThreads) + threadIdx.x;
  const bool active = batch < items.count;  // The others stay for the shuffles.
  Index head = take_digit(batch, items.per_token);
  const Index item = take_digit(head, items.per_head);
  const Index token = take_digit(batch, call.tokens);
  const bool is_q = head < items.q_groups;
  const RotatedTensor& tensor = is_q ? call.q : call.k;
  const Index groups = is_q ? items.q_groups : items.k_groups;
  if (!is_q) head -= items.q_groups;
  const auto has_head = [&](int nth) { return active && head + (nth * groups) < tensor.heads; };

  const bool first_half = item < items.paired;
  const bool rotates = kShuffles ? item < 2 * items.paired : first_half;
  const bool takes_both = !kShuffles && rotates;
  const Index column = (item * Lanes) + (kShuffles || rotates ? 0 : call.pairs);
  const auto place = [&](const HeadTensor& of, int nth, Index shift) {
    T* const start = static_cast<T*>(of.data) + of.offset(batch, head, token) + column_offset<Lanes>(of, column);
    return reinterpret_cast<Columns*>(start + (nth * groups * of.head_stride) + column_offset<Lanes>(of, shift));
  };
  cuda::std::array<Columns, kHeadsPerThread> own{};
  cuda::std::array<Columns, kHeadsPerThread> other{};
#pragma unroll
  for (int nth = 0; nth < kHeadsPerThread; ++nth) {
    if (has_head(nth)) own[nth] = *place(tensor.in, nth, 0);
    if (takes_both && has_head(nth)) other[nth] = *place(tensor.in, nth, call.pairs);
  }

  const Angles<Lanes> angles =
      Angles<Lanes>::load(call, batch, token, first_half ? column : column - call.pairs, active && rotates);
  const float sign = first_half ? -call.direction : call.direction;
#pragma unroll
  for (int nth = 0; nth < kHeadsPerThread; ++nth) {
    if constexpr (kShuffles) other[nth] = from_partner_lane(own[nth], static_cast<int>(items.paired));
    if (!has_head(nth)) continue;
    *place(tensor.out, nth, 0) = rotates ? angles.turned(own[nth], other[nth], sign) : own[nth];
    if (takes_both) *place(tensor.out, nth, call.pairs) = angles.turned(other[nth], own[nth], -sign);
  }
}

bool takes_packets(const RopeCall& call, int lanes) {
  const auto fits = [&](const RotatedTensor& x) {
    return x.heads == 0 || (in_packets(x.in, lanes) && in_packets(x.out, lanes));
  };
  return (call.pairs | call.head_width) % lanes == 0 && fits(call.q) && fits(call.k) &&
         call.cos.column_stride == 1 && call.sin.column_stride == 1;
}

template <class T, int Lanes, Partner Other>
void launch_rope(const RopeCall& call, const Target& target) {
  const bool in_place = call.q.in == call.q.out && call.k.in == call.k.out;
  const Index columns = in_place ? 2 * call.pairs : call.head_width;
  Items items{.paired = call.pairs / Lanes,
              .per_head = (Other == Partner::kShuffled ? columns : columns - call.pairs) / Lanes,
              .q_groups = ceil_div(call.q.heads, kHeadsPerThread),
              .k_groups = ceil_div(call.k.heads, kHeadsPerThread)};
  items.per_token = items.per_head * (items.q_groups + items.k_groups);
  items.count = items.per_token * call.tokens * call.batches;
  launch<rope_kernel<T, Lanes, Other>>(target, {ceil_div(items.count, kThreads), kThreads}, call, items);
}

// Whether the halves of every pair fall to lanes of one warp whose numbers differ in a single bit.
bool partners_share_a_warp(const RopeCall& call, int lanes) {
  const Index rotated = 2 * call.pairs;
  return rotated > 0 && (Index{kWarpSize} * lanes) % rotated == 0 && call.head_width % rotated == 0;
}

void rotate_one_dtype(const RopeCall& call, DType dtype, const Target& target) {
  with_float_type(dtype, [&]<class T>(T) {
    if (!takes_packets(call, kLanesOf<T>)) {
      launch_rope<T, 1, Partner::kLoaded>(call, target);
    } else if (partners_share_a_warp(call, kLanesOf<T>)) {
      launch_rope<T, kLanesOf<T>, Partner::kShuffled>(call, target);
    } else {
      launch_rope<T, kLanesOf<T>, Partner::kLoaded>(call, target);
    }
  });
}

void rotate(const RopeCall& call, const Target& target) {
  RopeCall part = call;
  if (call.k.in.dtype != call.q.in.dtype) {
    part.q = {};
    rotate_one_dtype(part, call.k.in.dtype, target);
    part.q = call.q;
    part.k = {};
  }
  rotate_one_dtype(part, call.q.in.dtype, target);
}

}  // namespace

const RopeKernels kRopeCuda{rotate};

}  // namespace warpsmith
