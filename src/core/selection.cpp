#include "core/selection.hpp"

#include <algorithm>

#include "core/base.hpp"

namespace warpsmith {
namespace {

std::string mismatch(const Capability& needs, const DeviceInfo& device) {
  if (!needs.missing.empty()) return concat("it needs the module ", needs.missing, ", which is not installed");
  if (device.device.type != needs.device) {
    return concat("it needs ", needs.device == DeviceType::kCpu ? "CPU" : "GPU", " tensors and these are on ",
                  to_string(device.device));
  }
  const bool too_old = device.compute_capability < needs.lowest;
  return concat("it needs sm_", too_old ? needs.lowest : needs.highest, too_old ? " at least" : " at most", " and ",
                to_string(device.device), " is sm_", device.compute_capability);
}

// What a requested name stands for: the op's own backend, or else one of that name that runs here, if any does.
const Backend& requested(std::span<const Backend* const> candidates, std::span<const Backend* const> known,
                         const DeviceInfo& device, const Request& request) {
  const std::size_t index = find_backend(candidates, request.backend);
  if (index < candidates.size()) return *candidates[index];
  for (const Backend* backend : known) {
    if (backend->name == request.backend && backend->capability.holds(device)) return *backend;
  }
  return require_backend(known, request.backend, request.source);
}

}  // namespace

std::size_t find_backend(std::span<const Backend* const> backends, std::string_view name) {
  return std::ranges::find(backends, name, &Backend::name) - backends.begin();
}

const Backend& require_backend(std::span<const Backend* const> known, std::string_view name,
                               std::string_view source) {
  const std::size_t index = find_backend(known, name);
  if (index < known.size()) return *known[index];
  std::string names;
  for (std::size_t i = 0; i < known.size(); ++i) {
    if (find_backend(known, known[i]->name) == i) names += concat(i == 0 ? "" : ", ", known[i]->name);
  }
  fail(ErrorKind::kBackend, source, " asks for backend '", name, "', but this build has only: ", names);
}

Selection select_backend(std::string_view op, std::span<const Backend* const> candidates,
                         std::span<const Backend* const> known, const DeviceInfo& device, const Request& request,
                         const DeclineFunction& declines) {
  std::string passed_over;
  std::string reasons;
  if (!request.backend.empty()) {
    const Backend& wanted = requested(candidates, known, device, request);
    const auto refusal = [&](const std::string& reason) {
      return concat(op, ": ", request.source, " asks for backend '", wanted.name, "', but ", reason);
    };
    if (!wanted.capability.holds(device)) fail(ErrorKind::kBackend, refusal(mismatch(wanted.capability, device)));
    const std::size_t index = find_backend(candidates, wanted.name);
    const bool implemented = index < candidates.size();
    const std::string reason = implemented ? declines(index) : "it does not implement this op";
    if (reason.empty()) return {index, {}};
    passed_over = refusal(reason);
    if (!implemented && request.names_op) fail(ErrorKind::kBackend, passed_over);
    if (request.strict) fail(ErrorKind::kBackend, passed_over, ", and WARPSMITH_STRICT forbids a fall-back");
    reasons = concat("; '", wanted.name, "': ", reason);
  }

  for (std::size_t index = 0; index < candidates.size(); ++index) {
    const Backend& backend = *candidates[index];
    if (!backend.capability.holds(device) || backend.name == request.backend) continue;
    const std::string reason = declines(index);
    if (reason.empty()) {
      return {index, passed_over.empty() ? "" : concat(passed_over, "; using '", backend.name, "'")};
    }
    reasons += concat("; '", backend.name, "': ", reason);
  }
  for (const Backend* backend : candidates) {
    if (backend->capability.holds(device)) continue;
    reasons += concat("; '", backend->name, "': ", mismatch(backend->capability, device));
  }
  fail(ErrorKind::kBackend, op, ": no backend can take this call", reasons);
}

}  // namespace warpsmith
