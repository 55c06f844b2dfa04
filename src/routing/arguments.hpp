#pragma once

// The argument checks that the routing ops share.

#include <vector>

#include "core/checks.hpp"
#include "formats/host_table.hpp"
#include "routing/ids.hpp"
#include "routing/shard.hpp"

namespace warpsmith {

Shard checked_shard(const Arguments& check, Index experts, const Sharding& sharding);

/// How many slots point at each of `rows`. Throws for a position past the last row.
std::vector<int> checked_uses(const Arguments& check, const Matrix& positions, Index rows, Device device,
                              void* stream);

}  // namespace warpsmith
