#include "device/for_each.cuh"
#include "gemm/handover.hpp"

namespace warpsmith::handover {

template <class Pass>
void launch(const Pass& pass, const Target& target) {
  launch_pass(pass, target);
}

template void launch(const Ends&, const Target&);
template void launch(const Gathering&, const Target&);
template void launch(const Finishing<1>&, const Target&);
template void launch(const Finishing<kWideEpilogue>&, const Target&);

}  // namespace warpsmith::handover
