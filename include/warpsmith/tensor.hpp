#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace warpsmith {

/// No op takes kFloat64 or kOther; they let a binding pass any tensor on and get an error that names it.
enum class DType : std::uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kInt32,
  kInt64,
  kUInt8,
  kFloat64,
  kOther,
  kFloat8E4M3,
  kBool
};

[[nodiscard]] std::string_view to_string(DType dtype);
[[nodiscard]] int size_of(DType dtype);

enum class DeviceType : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

[[nodiscard]] std::string to_string(Device device);

/// Memory that the caller owns, with a shape and strides counted in elements.
///
/// Inputs may have any strides and any alignment that their dtype allows. Row ops treat all axes but the last
/// as rows; those axes must merge into at most two, which holds for every tensor of rank 3 or less. An output's
/// rows must be contiguous and evenly spaced.
class TensorView {
 public:
  static constexpr int kMaxRank = 12;

  TensorView() = default;
  /// Empty `strides` mean row-major and contiguous.
  TensorView(void* data, DType dtype, Device device, std::span<const std::int64_t> shape,
             std::span<const std::int64_t> strides = {});
  TensorView(void* data, DType dtype, Device device, std::initializer_list<std::int64_t> shape,
             std::initializer_list<std::int64_t> strides = {})
      : TensorView(data, dtype, device, std::span(shape), std::span(strides)) {}

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] std::span<const std::int64_t> shape() const { return std::span(shape_).first(rank_); }
  /// A negative axis counts from the end.
  [[nodiscard]] std::int64_t size(int axis) const { return shape_.at(axis < 0 ? axis + rank_ : axis); }
  [[nodiscard]] std::int64_t stride(int axis) const { return strides_.at(axis < 0 ? axis + rank_ : axis); }
  [[nodiscard]] std::int64_t numel() const;

 private:
  void* data_ = nullptr;
  DType dtype_ = DType::kFloat32;
  Device device_;
  int rank_ = 1;
  std::array<std::int64_t, kMaxRank> shape_{};
  std::array<std::int64_t, kMaxRank> strides_{};
};

using OptionalTensor = std::optional<TensorView>;

}  // namespace warpsmith
