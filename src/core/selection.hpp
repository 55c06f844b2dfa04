#pragma once

// The one selection policy, as a pure function of the backends, a device's facts and the request.

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "core/device.hpp"

namespace warpsmith {

/// The devices that a backend can run on.
struct Capability {
  DeviceType device = DeviceType::kCpu;
  int lowest = 0;  ///< Compute capability, both ends included.
  int highest = 0;
  std::string_view missing;  ///< A module that it needs and that is not installed. Then it runs nowhere.

  [[nodiscard]] bool holds(const DeviceInfo& info) const {
    return missing.empty() && info.device.type == device && info.compute_capability >= lowest &&
           info.compute_capability <= highest;
  }
};

struct Backend {
  std::string_view name;
  Capability capability;
  int rank = 100;  ///< The lowest is tried first; ties go by name.
};

inline constexpr Backend kCpuBackend{"cpu", {DeviceType::kCpu}, 100};
inline constexpr Backend kCudaBackend{"cuda", {DeviceType::kCuda, 80, 9999}, 50};
inline constexpr Backend kSm90Backend{"sm90", {DeviceType::kCuda, 90, 90}, 20};

constexpr bool ranks_before(const Backend* a, const Backend* b) {
  return a->rank != b->rank ? a->rank < b->rank : a->name < b->name;
}

/// The wish that has precedence.
struct Request {
  std::string_view backend;  ///< Empty when there is none.
  std::string_view source;   ///< Who asked, for messages.
  bool names_op = false;     ///< Made for this op, not for all of them.
  bool strict = false;
};

struct Selection {
  std::size_t index = 0;  ///< Into the candidates.
  std::string warning;    ///< Why the requested backend was passed over, if it was.
};

/// Says why the candidate at an index declines the call; empty if it accepts. Each is asked at most once, and the
/// first to accept is chosen, so a candidate may run the call as its answer.
using DeclineFunction = std::function<std::string(std::size_t)>;

/// Chooses among `candidates`, the backends that implement `op` in order of rank. `known` is all backends,
/// among which a plug-in's name comes once for each of its ops.
///
/// A requested backend that is unknown or cannot run on the device is an error, and so is one requested for
/// this op that does not implement it. One that declines, or that was requested for all ops and lacks this
/// one, falls back with a warning, or is an error in strict mode.
Selection select_backend(std::string_view op, std::span<const Backend* const> candidates,
                         std::span<const Backend* const> known, const DeviceInfo& device, const Request& request,
                         const DeclineFunction& declines);

/// The index of the backend called `name`, or the size of `backends`.
std::size_t find_backend(std::span<const Backend* const> backends, std::string_view name);

/// The backend called `name`. Throws with the known names, blaming `source`, if there is none.
const Backend& require_backend(std::span<const Backend* const> known, std::string_view name,
                               std::string_view source);

}  // namespace warpsmith
