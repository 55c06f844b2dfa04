#pragma once

// The memory and the stream that a program brings to warpsmith, on the CPU or a GPU.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <vector>
#include <warpsmith/warpsmith.hpp>

#if WITH_CUDA
#include <cuda_runtime.h>

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}
#endif

/// Owns tensors on one device until it goes out of scope.
class Arena {
 public:
  using Shape = std::initializer_list<std::int64_t>;

  explicit Arena(warpsmith::Device device) : device_(device) {
    if (device.type == warpsmith::DeviceType::kCpu) return;
#if WITH_CUDA
    cudaStream_t stream = nullptr;
    check(cudaSetDevice(device.index));
    check(cudaStreamCreate(&stream));
    stream_.reset(stream, cudaStreamDestroy);
#else
    throw std::runtime_error("there is a GPU, but this program was built without the CUDA toolkit");
#endif
  }

  [[nodiscard]] warpsmith::Execution execution() const { return {.stream = stream_.get()}; }

  warpsmith::TensorView empty(warpsmith::DType dtype, Shape shape) {
    return {allocate(std::max<std::size_t>(bytes({nullptr, dtype, device_, shape}), 1)), dtype, device_, shape};
  }

  warpsmith::TensorView workspace(std::int64_t size) { return empty(warpsmith::DType::kUInt8, {size}); }

  template <class T>
  warpsmith::TensorView upload(const std::vector<T>& values, warpsmith::DType dtype, Shape shape) {
    const warpsmith::TensorView tensor = empty(dtype, shape);
    copy(tensor.data(), values.data(), bytes(tensor));
    return tensor;
  }

  /// Waits for the stream.
  template <class T>
  [[nodiscard]] std::vector<T> download(const warpsmith::TensorView& tensor) const {
    std::vector<T> values(tensor.numel());
    copy(values.data(), tensor.data(), bytes(tensor));
    return values;
  }

 private:
  static std::size_t bytes(const warpsmith::TensorView& tensor) {
    return static_cast<std::size_t>(tensor.numel()) * warpsmith::size_of(tensor.dtype());
  }

  void* allocate(std::size_t size) {
#if WITH_CUDA
    if (stream_) {
      void* data = nullptr;
      check(cudaMalloc(&data, size));
      return blocks_.emplace_back(data, cudaFree).get();
    }
#endif
    return blocks_.emplace_back(operator new(size), [](void* data) { operator delete(data); }).get();
  }

  void copy(void* to, const void* from, std::size_t size) const {
#if WITH_CUDA
    if (auto* const stream = static_cast<cudaStream_t>(stream_.get())) {
      check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream));
      check(cudaStreamSynchronize(stream));
      return;
    }
#endif
    std::memcpy(to, from, size);
  }

  warpsmith::Device device_;
  std::shared_ptr<void> stream_;
  std::vector<std::shared_ptr<void>> blocks_;
};
