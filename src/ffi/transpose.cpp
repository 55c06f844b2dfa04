#include "ffi/export.hpp"

namespace warpsmith::ffi {
namespace {

void transpose_into(const TensorView& x, const TensorView& y, std::string_view backend) {
  transpose({x, y}, execution_on(x, backend));
}

}  // namespace

WS_EXPORT(transpose, transpose_into)

}  // namespace warpsmith::ffi
