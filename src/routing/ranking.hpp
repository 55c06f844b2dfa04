#pragma once

// Choosing the best of a row, for host and device. A Team works on one row: a warp or part of one on a GPU, and one
// thread on the CPU. It has:
//
//   kSize, lane              Its number of members, and this one's place among them.
//   kHeld, kHoldsRow         How many values a member keeps in registers, and whether that covers the row.
//   max, min, sum(value)     Reductions, which give every member the same result.
//   sync()                   Makes the members' writes to scratch memory visible to each other.

#include <cstring>

#include "routing/ids.hpp"

namespace warpsmith {

/// A float as an integer of the same order, with -0 equal to +0 and NaN above all else.
using Key = std::uint32_t;

/// Below the key of every float, -inf included, so an entry that is out of the running never wins again.
inline constexpr Key kOut = 0;

WS_HOST_DEVICE Key to_key(float value) {
  const float canonical = value + 0.0F;
  Key bits = 0;
  std::memcpy(&bits, &canonical, sizeof(bits));
  if (std::isnan(value)) return ~Key{0};
  return canonical < 0 ? ~bits : bits | 0x80000000U;
}

WS_HOST_DEVICE float from_key(Key key) {
  const Key bits = (key & 0x80000000U) != 0 ? key & 0x7FFFFFFFU : ~key;
  float value = 0;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

/// Values that stay in registers. std::array is for the host alone, and cuda::std::array needs the toolkit.
template <class T, int Count>
struct Held {
  T values[Count];  // NOLINT(modernize-avoid-c-arrays)

  WS_HOST_DEVICE T& operator[](int index) { return values[index]; }
  WS_HOST_DEVICE const T& operator[](int index) const { return values[index]; }
};

/// Deals out [0, count) among the team, and calls `body` on this member's share.
template <class Team, class Body>
WS_HOST_DEVICE void deal(const Team& team, int count, const Body& body) {
#pragma unroll 1
  for (int index = team.lane; index < count; index += Team::kSize) body(index);
}

/// A token's row, dealt out among the team. Each member keeps its first few values for later passes.
template <class Team>
class TeamRow {
 public:
  WS_HOST_DEVICE TeamRow(const Team& team, const Matrix& matrix, Index token)
      : matrix_(matrix), token_(token), lane_(team.lane), first_(load(team.lane)) {}

  [[nodiscard]] WS_HOST_DEVICE int size() const { return static_cast<int>(matrix_.columns); }
  [[nodiscard]] WS_HOST_DEVICE float at(int column) const { return matrix_.number(token_, column); }

  /// Calls `body(column, value)` on this member's columns.
  template <class Body>
  WS_HOST_DEVICE void for_each(const Body& body) const {
    Batch batch = first_;
    for (int first = lane_; first < size();) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + (i * Team::kSize) < size()) body(first + (i * Team::kSize), batch[i]);
      }
      if constexpr (Team::kHoldsRow) break;
      first += kBatch * Team::kSize;
      if (first < size()) batch = load(first);
    }
  }

  /// Writes `value_of(column, value)` to the token's row of `out`, whose rows are contiguous.
  template <class ValueOf>
  WS_HOST_DEVICE void write(const Matrix& out, const ValueOf& value_of) const {
    if (out.dtype == DType::kFloat32) {
      write_as(&out.at<float>(token_, 0), value_of);
    } else if (out.dtype == DType::kBFloat16) {
      write_as(&out.at<BFloat16>(token_, 0), value_of);
    } else {
      write_as(&out.at<Float16>(token_, 0), value_of);
    }
  }

 private:
  static constexpr int kBatch = Team::kHeld;
  using Batch = Held<float, kBatch>;

  template <class T, class ValueOf>
  WS_HOST_DEVICE void write_as(T* row, const ValueOf& value_of) const {
    for_each([&](int column, float value) { row[column] = from_float<T>(value_of(column, value)); });
  }

  template <class T>
  [[nodiscard]] WS_HOST_DEVICE Batch load_as(int first) const {
    Held<T, kBatch> elements{};
    Index offset = matrix_.offset(token_, first);
#pragma unroll
    for (int i = 0; i < kBatch; ++i, offset += Team::kSize * matrix_.column_stride) {
      if (first + (i * Team::kSize) < size()) elements[i] = static_cast<const T*>(matrix_.data)[offset];
    }
    Batch batch{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = to_float(elements[i]);
    return batch;
  }

  [[nodiscard]] WS_HOST_DEVICE Batch load(int first) const {
    if (matrix_.dtype == DType::kFloat32) return load_as<float>(first);
    return matrix_.dtype == DType::kBFloat16 ? load_as<BFloat16>(first) : load_as<Float16>(first);
  }

  const Matrix& matrix_;
  Index token_;
  int lane_;
  Batch first_;
};

/// choose_best with each member's keys in `Count` registers.
template <int Count, class Team, class Take>
WS_HOST_DEVICE void choose_among_held(const Team& team, const Key* keys, int count, int k, const Take& take) {
  const auto index_of = [&](int i) { return team.lane + (i * Team::kSize); };
  Held<Key, Count> held{};
#pragma unroll
  for (int i = 0; i < Count; ++i) held[i] = index_of(i) < count ? keys[index_of(i)] : kOut;
#pragma unroll 1
  for (int place = 0; place < k; ++place) {
    Key best = held[0];
#pragma unroll
    for (int i = 1; i < Count; ++i) best = held[i] > best ? held[i] : best;
    best = team.max(best);
    int own = count;
#pragma unroll
    for (int i = Count - 1; i >= 0; --i) own = held[i] == best ? index_of(i) : own;
    const int winner = team.min(own);
#pragma unroll
    for (int i = 0; i < Count; ++i) held[i] = winner == index_of(i) ? kOut : held[i];
    if (winner == own) take(place, winner);
  }
}

/// choose_best with a pass over memory for each place.
template <class Team, class Take>
WS_HOST_DEVICE void choose_by_scanning(const Team& team, Key* keys, int count, int k, const Take& take) {
#pragma unroll 1
  for (int place = 0; place < k; ++place) {
    Key best = kOut;
    int own = count;
    deal(team, count, [&](int index) {
      own = keys[index] > best ? index : own;
      best = keys[index] > best ? keys[index] : best;
    });
    const int winner = team.min(best == team.max(best) ? own : count);
    if (winner != own) continue;
    keys[winner] = kOut;
    take(place, winner);
  }
}

/// Calls `take(place, index)`, on the member that was dealt `index`, for the `k` best keys in order. Of equal keys
/// the first wins. A member reads only the keys that it was dealt, and may overwrite the winners with kOut.
template <class Team, class Take>
WS_HOST_DEVICE void choose_best(const Team& team, Key* keys, int count, int k, const Take& take) {
  if (count <= Team::kSize) {
    choose_among_held<1>(team, keys, count, k, take);
  } else if (Team::kHoldsRow || count <= Team::kHeld * Team::kSize) {
    choose_among_held<Team::kHeld>(team, keys, count, k, take);
  } else {
    choose_by_scanning(team, keys, count, k, take);
  }
}

/// Members that start at different keys of equal groups read different banks of shared memory.
WS_HOST_DEVICE float sum_of_best_two(const Key* keys, int count, int start) {
  Key best = kOut;
  Key second = kOut;
  for (int i = start; i < start + count; ++i) {
    const Key key = keys[i < count ? i : i - count];
    const Key loser = key < best ? key : best;
    second = loser > second ? loser : second;
    best = key > best ? key : best;
  }
  return from_key(best) + from_key(second);
}

/// Adds the `summed` best, largest first. Each pass finds the next value down and how often it occurs.
WS_HOST_DEVICE float sum_of_best(const Key* keys, int count, int summed) {
  float sum = 0;
#pragma unroll 1
  for (Key ceiling = ~Key{0}; summed > 0;) {
    Key best = kOut;
    int copies = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      if (keys[i] > ceiling || keys[i] < best) continue;
      copies = keys[i] == best ? copies + 1 : 1;
      best = keys[i];
    }
#pragma unroll 1
    for (; copies > 0 && summed > 0; --copies, --summed) sum += from_key(best);
    ceiling = best - 1;
  }
  return sum;
}

/// Equal runs of experts, each of which scores the sum of its `summed` best keys.
struct ExpertGroups {
  int count = 0;
  int size = 0;
  int summed = 0;

  /// Writes the groups' keys for choose_best.
  template <class Team>
  WS_HOST_DEVICE void score(const Team& team, const Key* keys, Key* group_keys) const {
    team.sync();  // A group's keys were written by several members.
    deal(team, count, [&](int group) {
      const Key* first = keys + (Index{group} * size);
      group_keys[group] = to_key(summed == 2 ? sum_of_best_two(first, size, team.lane < size ? team.lane : 0)
                                             : sum_of_best(first, size, summed));
    });
  }
};

}  // namespace warpsmith
