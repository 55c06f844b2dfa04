#include "ffi/export.hpp"

namespace warpsmith::ffi {
namespace {

void rotate(const TensorView& q, const TensorView& k, const TensorView& cos, const TensorView& sin,
            const TensorView& q_out, const TensorView& k_out, bool inverse, std::string_view backend) {
  rope({q, k, cos, sin, q_out, k_out}, {inverse}, execution_on(q, backend));
}

}  // namespace

WS_EXPORT(rope, rotate)

}  // namespace warpsmith::ffi
