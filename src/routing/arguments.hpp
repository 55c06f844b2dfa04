#pragma once

// The argument checks that the routing ops share.

#include <limits>
#include <vector>

#include "core/checks.hpp"
#include "core/host_values.hpp"
#include "routing/ids.hpp"
#include "routing/shard.hpp"

namespace warpsmith {

/// Experts, slots and positions are numbered in int32, with room for a loop to step past the last.
inline constexpr Index kMaxRoutingCount = std::numeric_limits<std::int32_t>::max() - (1 << 16);

/// The argument, which must be a table of int64 or int32.
Matrix as_ids(Argument argument);
/// A vector of `count` elements as a single column.
Matrix as_column(const Vector& vector, Index count);

void require_between(const Arguments& check, std::string_view name, Index value, Index lowest,
                     Index highest = kMaxRoutingCount);

Shard checked_shard(const Arguments& check, Index experts, const Sharding& sharding);

/// A table of integers as the host can read it.
class HostTable {
 public:
  HostTable(const Matrix& table, Device device, void* stream);

  Index operator()(Index row, Index column = 0) const { return table_.integer(row, column); }

 private:
  HostValues values_;
  Matrix table_;
};

/// How many slots point at each of `rows`. Throws for a position past the last row.
std::vector<int> checked_uses(const Arguments& check, const Matrix& positions, Index rows, Device device,
                              void* stream);

}  // namespace warpsmith
