#include <vector>

#include "routing/mapping.hpp"

namespace warpsmith {
namespace {

std::vector<int> histogram(const Slots& slots) {
  std::vector<int> counts(slots.experts);
  for (int slot = 0; slot < slots.count(); ++slot) {
    if (const int expert = slots.expert(slot); expert != kNothing) ++counts[expert];
  }
  return counts;
}

void map(const MappingCall& call, const Target& /*target*/) {
  const Slots& slots = call.slots;
  const std::vector<int> counts = histogram(slots);
  std::vector<int> next(slots.experts);
  int start = 0;
  for (int expert = 0; expert < slots.experts; ++expert) {
    next[expert] = start;
    call.set_range(expert, start, call.padded(counts[expert]));
    start += call.padded(counts[expert]);
  }
  call.pad(0, call.rows, 1);
  for (int slot = 0; slot < slots.count(); ++slot) {
    const int expert = slots.expert(slot);
    call.place(slot, expert, expert == kNothing ? kNothing : next[expert]++);
  }
}

void count(const CountCall& call, const Target& /*target*/) {
  const std::vector<int> counts = histogram(call.slots);
  for (int expert = 0; expert < call.slots.experts; ++expert) call.set_total(expert, counts[expert]);
}

}  // namespace

const MappingKernels kMappingCpu{map, count};

}  // namespace warpsmith
