#include <variant>

#include "device/batch.cuh"
#include "device/copy.hpp"
#include "device/packet.cuh"

namespace warpsmith {
namespace {

constexpr int kCopyPackets = 4;  // Of a thread, all loaded before the first is stored.
constexpr Index kCopyBlockBytes = Index{kBatchThreads} * kCopyPackets * kPacketBytes;

struct BatchedCopy : ByteCopy {
  static BatchedCopy of(const ByteCopy& copy) { return {copy}; }
  static Index blocks(const ByteCopy& copy) { return ceil_div(copy.bytes, kCopyBlockBytes); }
};

using Copies = Batch<std::monostate, BatchedCopy, 64>;

__global__ void __launch_bounds__(kBatchThreads) copy_kernel(const __grid_constant__ Copies batch) {
  const int index = batch.tensor_of(blockIdx.x);
  const ByteCopy& copy = batch.tensors[index];
  const Index first = (blockIdx.x - batch.first_blocks[index]) * kCopyBlockBytes;
  const std::byte* const from = copy.from + first;
  std::byte* const to = copy.to + first;
  const auto bytes = static_cast<unsigned>(lesser(copy.bytes - first, kCopyBlockBytes));
  const unsigned packets = is_packet_aligned(from) && is_packet_aligned(to) ? bytes / kPacketBytes : 0;

  array<uint4, kCopyPackets> loaded;
#pragma unroll
  for (int i = 0; i < kCopyPackets; ++i) {
    const unsigned packet = threadIdx.x + (i * kBatchThreads);
    if (packet < packets) loaded[i] = reinterpret_cast<const uint4*>(from)[packet];
  }
#pragma unroll
  for (int i = 0; i < kCopyPackets; ++i) {
    const unsigned packet = threadIdx.x + (i * kBatchThreads);
    if (packet < packets) reinterpret_cast<uint4*>(to)[packet] = loaded[i];
  }
  for (unsigned byte = (packets * kPacketBytes) + threadIdx.x; byte < bytes; byte += kBatchThreads) {
    to[byte] = from[byte];
  }
}

}  // namespace

void launch_copies(std::span<const ByteCopy> copies, const Target& target) {
  Copies::run<copy_kernel>({}, copies, target);
}

}  // namespace warpsmith
