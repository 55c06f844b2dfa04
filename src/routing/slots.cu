#include "device/for_each.cuh"
#include "routing/slots.hpp"

namespace warpsmith {
namespace {

template <class Call>
void each_token(const Call& call, const Target& target) {
  launch_for_each(target, call.in.rows, call);
}

}  // namespace

const SlotKernels kSlotsCuda{each_token, each_token, each_token, each_token};

}  // namespace warpsmith
