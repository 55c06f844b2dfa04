#include "warpsmith/tensor.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/base.hpp"

namespace warpsmith {
namespace {

struct DTypeFacts {
  std::string_view name;
  int bytes;
};

// In the order of DType.
constexpr auto kDTypes = std::to_array<DTypeFacts>({{"float32", 4},
                                                    {"bfloat16", 2},
                                                    {"float16", 2},
                                                    {"int32", 4},
                                                    {"int64", 8},
                                                    {"uint8", 1},
                                                    {"float64", 8},
                                                    {"(unsupported)", 1},
                                                    {"float8_e4m3fn", 1},
                                                    {"bool", 1}});

}  // namespace

std::string_view to_string(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)).name; }

int size_of(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)).bytes; }

std::string to_string(Device device) {
  return device.type == DeviceType::kCpu ? "cpu" : concat("cuda:", device.index);
}

TensorView::TensorView(void* data, DType dtype, Device device, std::span<const Index> shape,
                       std::span<const Index> strides)
    : data_(data), dtype_(dtype), device_(device), rank_(static_cast<int>(shape.size())) {
  if (rank_ > kMaxRank) fail(ErrorKind::kValue, "a tensor has ", rank_, " axes, expected at most ", kMaxRank);
  if (!strides.empty() && strides.size() != shape.size()) {
    fail(ErrorKind::kValue, "a tensor has ", strides.size(), " strides, expected ", shape.size());
  }
  Index dense_stride = 1;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    if (shape[axis] < 0) fail(ErrorKind::kValue, "a tensor has size ", shape[axis], ", expected 0 or more");
    shape_[axis] = shape[axis];
    strides_[axis] = strides.empty() ? dense_stride : strides[axis];
    dense_stride *= std::max<Index>(shape[axis], 1);
  }
}

Index TensorView::numel() const {
  return std::accumulate(shape_.begin(), shape_.begin() + rank_, Index{1}, std::multiplies<>());
}

}  // namespace warpsmith
