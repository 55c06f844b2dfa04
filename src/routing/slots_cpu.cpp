#include "core/parallel.hpp"
#include "routing/slots.hpp"

namespace warpsmith {
namespace {

template <class Call>
void each_token(const Call& call, const Target& /*target*/) {
  parallel_for(call.in.rows, call.in.columns, call);
}

}  // namespace

const SlotKernels kSlotsCpu{each_token, each_token, each_token, each_token};

}  // namespace warpsmith
