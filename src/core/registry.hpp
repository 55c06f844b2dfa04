#pragma once

#include <atomic>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/selection.hpp"
#include "core/target.hpp"
#include "warpsmith/backend.hpp"

namespace warpsmith {

/// Plug-ins are offered work. Questions, such as the size of a workspace, are for the built-in backends.
enum class Purpose : std::uint8_t { kWork, kQuestion };

struct Registration;

/// An op as the registry lists it. Constructing one registers it for the life of the process.
class RegisteredOp {
 public:
  RegisteredOp(std::string_view name, std::vector<const Backend*> backends);
  RegisteredOp(const RegisteredOp&) = delete;
  RegisteredOp& operator=(const RegisteredOp&) = delete;
  ~RegisteredOp();

  [[nodiscard]] std::string_view name() const { return name_; }
  [[nodiscard]] std::span<const Backend* const> backends() const { return backends_; }
  [[nodiscard]] const Backend* last() const { return last_.load(std::memory_order_relaxed); }

  /// The wish with precedence: `argument`, WARPSMITH_BACKEND_<OP>, WARPSMITH_BACKEND, then the pin.
  [[nodiscard]] Request request(std::string_view argument) const;

 protected:
  /// Selects, gives any warning and records the choice. Returns null if the call is a plug-in's, and so is done.
  const Backend* choose(const DeviceInfo& device, std::string_view argument, Purpose purpose,
                        const DeclineFunction& declines) const;

 private:
  const Backend* choose_with(std::span<const Registration> plugins, const DeviceInfo& device, Request request,
                             Purpose purpose, const DeclineFunction& declines) const;
  const Backend* record(std::span<const Backend* const> candidates, const Selection& selection) const;

  std::string_view name_;
  std::string variable_;
  std::vector<const Backend*> backends_;
  mutable std::atomic<const Backend*> last_ = nullptr;
};

/// Throws with the known names if there is no such op.
const RegisteredOp& require_op(std::string_view name);

/// Clears a pin on a backend that is gone, and lets the warnings about it be given again.
void forget_backend(std::string_view name);

/// An op with a table of functions, `Kernels`, for each backend that implements it.
template <class Kernels>
class Op : public RegisteredOp {
 public:
  struct Implementation {
    const Backend* backend;
    const Kernels* kernels;
  };

  Op(std::string_view name, std::initializer_list<Implementation> implementations)
      : RegisteredOp(name, backends_of(implementations)), implementations_(implementations) {}

  /// Runs the member `entry` of the selected backend's table, with the tensors' device current.
  ///
  /// Where `Kernels` has a member `decline(call, device_info)`, a backend that returns a reason from it is
  /// passed over. It may be generic, or overloaded for each kind of call.
  ///
  /// A member that returns something is taken to be a question. The result is 0 where a plug-in has the call.
  template <class Result, class Call>
  Result run(Result (*Kernels::*entry)(const Call&, const Target&), const Call& call, Device device,
             const Execution& execution,
             Purpose purpose = std::is_void_v<Result> ? Purpose::kWork : Purpose::kQuestion) const {
    const Target target{device_info(device), execution.stream};
    const auto declines = [&](std::size_t index) -> std::string {
      if constexpr (requires(const Kernels& kernels) { kernels.decline(call, target.device); }) {
        return kernels_of(*backends()[index]).decline(call, target.device);
      } else {
        return {};
      }
    };
    const Backend* backend = choose(target.device, execution.backend, purpose, std::cref(declines));
    if (backend == nullptr) return Result();
    const DeviceGuard guard(device);
    return (kernels_of(*backend).*entry)(call, target);
  }

 private:
  static std::vector<const Backend*> backends_of(std::initializer_list<Implementation> implementations) {
    std::vector<const Backend*> backends;
    for (const Implementation& implementation : implementations) backends.push_back(implementation.backend);
    return backends;
  }

  [[nodiscard]] const Kernels& kernels_of(const Backend& backend) const {
    auto found = implementations_.begin();
    while (found->backend != &backend) ++found;
    return *found->kernels;
  }

  std::vector<Implementation> implementations_;
};

}  // namespace warpsmith

/// Its arguments in a build with CUDA, nothing in one without: for the GPU rows of an Op's table.
#ifdef WARPSMITH_WITH_CUDA
#define WS_IF_CUDA(...) __VA_ARGS__
#else
#define WS_IF_CUDA(...)
#endif
