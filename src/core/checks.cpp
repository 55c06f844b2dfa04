#include "core/checks.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <vector>

namespace warpsmith {
namespace {

struct Axis {
  Index size;
  Index stride;
};

bool aligned(const void* data, int bytes) { return reinterpret_cast<std::uintptr_t>(data) % bytes == 0; }

}  // namespace

std::string format_shape(std::span<const Index> shape) {
  std::string text;
  for (const Index size : shape) text += concat(text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

TensorView with_last_axes_swapped(const TensorView& tensor) {
  std::vector<Index> shape;
  std::vector<Index> strides;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int source = axis < tensor.rank() - 2 ? axis : (2 * tensor.rank()) - 3 - axis;
    shape.push_back(tensor.size(source));
    strides.push_back(tensor.stride(source));
  }
  return {tensor.data(), tensor.dtype(), tensor.device(), shape, strides};
}

Argument::Argument(std::string_view op, std::string_view name, const TensorView* tensor, Device device)
    : op_(op), name_(name), tensor_(tensor) {
  if (tensor == nullptr) return;
  if (tensor->device() != device) {
    reject(ErrorKind::kValue, "is on ", to_string(tensor->device()), ", expected ", to_string(device));
  }
  if (tensor->data() == nullptr && tensor->numel() != 0) {
    reject(ErrorKind::kValue, "has no data (a fake tensor or a wrapper?), expected real memory");
  }
  if (!aligned(tensor->data(), size_of(tensor->dtype()))) {
    reject(ErrorKind::kValue, "starts at ", tensor->data(), ", expected an address aligned for ",
           to_string(tensor->dtype()));
  }
}

Argument& Argument::floating() { return dtype({DType::kFloat32, DType::kBFloat16, DType::kFloat16}); }

Argument& Argument::sized() {
  if (tensor_ == nullptr || tensor_->dtype() != DType::kOther) return *this;
  reject(ErrorKind::kType, "has a dtype of unknown size, expected a view of it as integers");
}

Argument& Argument::dtype(std::initializer_list<DType> expected) {
  if (tensor_ == nullptr || std::ranges::find(expected, tensor_->dtype()) != expected.end()) return *this;
  std::string names;
  for (const DType option : expected) {
    const std::string_view name = to_string(option);
    if (!names.ends_with(concat(" ", name))) names += concat(names.empty() ? " " : " or ", name);
  }
  reject(ErrorKind::kType, "has dtype ", to_string(tensor_->dtype()), ", expected", names);
}

Argument& Argument::rank(int lowest, int highest) {
  if (tensor_ == nullptr || (tensor_->rank() >= lowest && tensor_->rank() <= highest)) return *this;
  reject(ErrorKind::kValue, "has shape ", format_shape(tensor_->shape()), ", expected rank ", lowest,
         lowest == highest ? "" : concat(" to ", highest));
}

Argument& Argument::shape(std::span<const Index> expected) {
  if (tensor_ == nullptr || std::ranges::equal(tensor_->shape(), expected)) return *this;
  reject(ErrorKind::kValue, "has shape ", format_shape(tensor_->shape()), ", expected ", format_shape(expected));
}

Argument& Argument::output() {
  is_output_ = true;
  if (tensor_ == nullptr || tensor_->numel() == 0) return *this;
  if (tensor_->rank() > 0 && tensor_->size(-1) > 1 && tensor_->stride(-1) != 1) {
    reject(ErrorKind::kValue, "has stride ", tensor_->stride(-1), " on its last axis, expected 1");
  }
  std::array<Axis, TensorView::kMaxRank> storage{};
  const std::span axes = std::span(storage).first(tensor_->rank());
  for (int axis = 0; axis < tensor_->rank(); ++axis) {
    axes[axis] = {tensor_->size(axis), std::abs(tensor_->stride(axis))};
  }
  std::ranges::sort(axes, {}, &Axis::stride);
  Index covered = 1;
  for (const Axis& axis : axes) {
    if (axis.size > 1 && axis.stride < covered) {
      reject(ErrorKind::kValue, "overlaps itself, expected an output with a place for every element");
    }
    covered += (axis.size - 1) * axis.stride;
  }
  return *this;
}

Rows Argument::rows() const {
  if (tensor_ == nullptr) return {};
  const int rank = tensor_->rank();
  Rows rows{.data = tensor_->data(), .count = 1, .width = 1, .dtype = tensor_->dtype()};
  if (rank == 0) return rows;
  rows.width = tensor_->size(-1);
  if (rows.width > 1) rows.column_stride = tensor_->stride(-1);
  for (int axis = 0; axis < rank - 1; ++axis) rows.count *= tensor_->size(axis);
  if (tensor_->numel() == 0) return rows;

  std::array<Axis, 2> merged{};  // Innermost first.
  std::size_t levels = 0;
  for (int axis = rank - 2; axis >= 0; --axis) {
    const Axis next{tensor_->size(axis), tensor_->stride(axis)};
    if (next.size == 1) continue;
    if (levels > 0 && next.stride == merged[levels - 1].size * merged[levels - 1].stride) {
      merged[levels - 1].size *= next.size;
    } else if (levels < merged.size()) {
      merged[levels++] = next;
    } else {
      reject(ErrorKind::kValue, "has three or more unrelated row strides, expected at most two");
    }
  }
  rows.row_stride = merged[0].stride;
  if (levels == 2) {
    if (is_output_) reject(ErrorKind::kValue, "has two unrelated row strides, expected evenly spaced rows");
    rows.run_length = merged[0].size;
    rows.run_stride = merged[1].stride;
  }
  return rows;
}

Vector Argument::vector() const {
  if (tensor_ == nullptr) return {};
  return {tensor_->data(), tensor_->numel() > 1 ? tensor_->stride(0) : 0, tensor_->dtype()};
}

void* Argument::workspace(Index bytes) {
  dtype(DType::kUInt8).rank(1, 1).output();
  const Index given = tensor_ == nullptr ? 0 : tensor_->numel();
  if (given < bytes) reject(ErrorKind::kValue, "has ", given, " bytes, expected at least ", bytes);
  if (given == 0) return nullptr;
  if (!aligned(tensor_->data(), 16)) {
    reject(ErrorKind::kValue, "starts at ", tensor_->data(), ", expected an address aligned to 16 bytes");
  }
  return tensor_->data();
}

void Arguments::require_finite(std::string_view name, float value) const {
  require(std::isfinite(value), name, " is ", value, ", expected a finite number");
}

void Arguments::require_not_negative(std::string_view name, float value) const {
  require(std::isfinite(value) && value >= 0, name, " is ", value, ", expected a finite number from 0 up");
}

void Arguments::require_between(std::string_view name, Index value, Index lowest, Index highest) const {
  require(value >= lowest && value <= highest, name, " is ", value, ", expected ", lowest, " to ", highest);
}

}  // namespace warpsmith
