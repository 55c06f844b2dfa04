#include "device/copy.hpp"

#include <bit>

#include "ffi/export.hpp"

namespace warpsmith::ffi {
namespace {

/// It takes addresses, on the device of `beside`, since a CUDA graph's buffers are no tensors.
void copy_addresses(const TensorView& beside, const IndexList& from, const IndexList& to, const IndexList& bytes) {
  if (from.size() != bytes.size() || to.size() != bytes.size()) {
    fail(ErrorKind::kValue, "copy_bytes: ", from.size(), " sources and ", to.size(),
         " destinations came, expected ", bytes.size());
  }
  std::vector<ByteCopy> copies(bytes.size());
  for (std::size_t i = 0; i < copies.size(); ++i) {
    copies[i] = {std::bit_cast<const std::byte*>(from[i]), std::bit_cast<std::byte*>(to[i]), bytes[i]};
  }
  copy_bytes(copies, beside.device(), execution_on(beside, {}));
}

}  // namespace

WS_EXPORT(copy_bytes, copy_addresses)

}  // namespace warpsmith::ffi
