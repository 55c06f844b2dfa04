#include "routing/arguments.hpp"

namespace warpsmith {

Shard checked_shard(const Arguments& check, Index experts, const Sharding& sharding) {
  check.require_between("num_experts", experts, 1);
  check.require_between("ep_size", sharding.ep_size, 1);
  check.require_between("tp_size", sharding.tp_size, 1);
  check.require_between("tp_rank", sharding.tp_rank, 0, sharding.tp_size - 1);
  check.require(sharding.tp_size == 1 || experts % sharding.ep_size == 0, "ep_size is ", sharding.ep_size,
                ", expected a divisor of the ", experts, " experts");
  return {static_cast<int>(experts), static_cast<int>(experts / sharding.ep_size),
          static_cast<int>(sharding.tp_rank), static_cast<int>(sharding.tp_size)};
}

std::vector<int> checked_uses(const Arguments& check, const Matrix& positions, Index rows, Device device,
                              void* stream) {
  const HostTable table(positions, device, stream);
  std::vector<int> uses(rows);
  for (Index token = 0; token < positions.rows; ++token) {
    for (Index k = 0; k < positions.columns; ++k) {
      const Index position = table(token, k);
      check.require(position < rows, "token_topk_to_pos[", token, ", ", k, "] is ", position,
                    ", expected -1 or one of ", rows, " rows");
      if (position >= 0) ++uses[position];
    }
  }
  return uses;
}

}  // namespace warpsmith
