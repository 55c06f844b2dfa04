#include "core/registry.hpp"

#include <algorithm>
#include <cctype>
#include <iostream>
#include <mutex>
#include <set>
#include <utility>

#include "core/base.hpp"
#include "core/environment.hpp"
#include "core/plugin.hpp"

namespace warpsmith {
namespace {

struct Registry {
  // Changed only while ops are constructed or destroyed, which is when the library loads and unloads.
  std::vector<const RegisteredOp*> ops;
  std::vector<const Backend*> backends;

  std::atomic<const Backend*> pin = nullptr;

  std::mutex warning_mutex;
  std::set<std::string> warned;
  std::function<void(const std::string&)> warning_handler;
};

// Never destroyed: the handler may belong to an interpreter that has ended by then.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

void warn_once(const std::string& message) {
  std::unique_lock lock(registry().warning_mutex);
  if (!registry().warned.insert(message).second) return;
  const auto handler = registry().warning_handler;
  lock.unlock();
  if (handler) {
    handler(message);
  } else {
    std::cerr << "warpsmith: " << message << '\n';
  }
}

using Backends = std::vector<const Backend*>;

std::span<const Registration> rows_of(const Registrations& plugins) {
  return plugins ? std::span(*plugins) : std::span<const Registration>();
}

// `built_in` and the plug-ins of `op`, or of all ops if that is empty, in order of rank.
Backends with_plugins(std::span<const Backend* const> built_in, std::span<const Registration> plugins,
                      std::string_view op = {}) {
  Backends backends(built_in.begin(), built_in.end());
  for (const Registration& row : plugins) {
    if (op.empty() || row.op == op) backends.push_back(row.backend);
  }
  std::ranges::sort(backends, ranks_before);
  return backends;
}

bool any_runs(std::span<const Backend* const> backends, const DeviceInfo& device) {
  return std::ranges::any_of(backends, [&](const Backend* backend) { return backend->capability.holds(device); });
}

// Has a plug-in run the call, or returns why it did not. Selection itself reports on the one that was requested.
std::string offer(const Registration& row, const EntryCall* call, Device device, const Request& request) {
  if (call == nullptr) return "plug-ins take only calls that come through TVM FFI";
  const DeviceGuard guard(device);
  const Plugin::Answer answer = row.plugin->offer(*call, device);
  if (answer.failed && row.backend->name != request.backend) {
    const std::string message =
        concat(row.op, ": backend '", row.backend->name, "' is passed over, since ", answer.refusal);
    if (request.strict) fail(ErrorKind::kBackend, message, ", and WARPSMITH_STRICT forbids a fall-back");
    warn_once(message);
  }
  return answer.refusal;
}

}  // namespace

const RegisteredOp& require_op(std::string_view name) {
  const auto found = std::ranges::find(registry().ops, name, &RegisteredOp::name);
  if (found != registry().ops.end()) return **found;
  std::string names;
  for (const std::string& known : op_names()) names += concat(names.empty() ? "" : ", ", known);
  fail(ErrorKind::kValue, "op is '", name, "', expected one of: ", names);
}

void forget_backend(std::string_view name) {
  if (const Backend* pin = registry().pin.load(); pin != nullptr && pin->name == name) registry().pin = nullptr;
  const std::string mention = concat("backend '", name, "'");
  const std::scoped_lock lock(registry().warning_mutex);
  std::erase_if(registry().warned,
                [&](const std::string& text) { return text.find(mention) != std::string::npos; });
}

RegisteredOp::RegisteredOp(std::string_view name, std::vector<const Backend*> backends)
    : name_(name), variable_("WARPSMITH_BACKEND_"), backends_(std::move(backends)) {
  for (const unsigned char letter : name) variable_ += static_cast<char>(std::toupper(letter));
  std::ranges::sort(backends_, ranks_before);
  registry().ops.push_back(this);
  std::vector<const Backend*>& known = registry().backends;
  for (const Backend* backend : backends_) {
    if (find_backend(known, backend->name) == known.size()) known.push_back(backend);
  }
  std::ranges::sort(known, ranks_before);
}

RegisteredOp::~RegisteredOp() { std::erase(registry().ops, this); }

Request RegisteredOp::request(std::string_view argument) const {
  const bool strict = environment_flag("WARPSMITH_STRICT");
  if (!argument.empty()) return {argument, "the call", true, strict};
  if (const auto name = environment_text(variable_.c_str()); !name.empty()) return {name, variable_, true, strict};
  if (const auto name = environment_text("WARPSMITH_BACKEND"); !name.empty()) {
    return {name, "WARPSMITH_BACKEND", false, strict};
  }
  if (const Backend* pin = registry().pin.load()) return {pin->name, "set_backend", false, strict};
  return {.strict = strict};
}

const Backend* RegisteredOp::record(std::span<const Backend* const> candidates, const Selection& selection) const {
  if (!selection.warning.empty()) warn_once(selection.warning);
  last_.store(candidates[selection.index], std::memory_order_relaxed);
  return candidates[selection.index];
}

const Backend* RegisteredOp::choose(const DeviceInfo& device, std::string_view argument, Purpose purpose,
                                    const DeclineFunction& declines) const {
  if (const Registrations plugins = registrations()) {
    return choose_with(*plugins, device, request(argument), purpose, declines);
  }
  return record(backends_,
                select_backend(name_, backends_, registry().backends, device, request(argument), declines));
}

const Backend* RegisteredOp::choose_with(std::span<const Registration> plugins, const DeviceInfo& device,
                                         Request request, Purpose purpose, const DeclineFunction& declines) const {
  using enum EntryCall::State;
  EntryCall* const call = EntryCall::current();
  if (call != nullptr && call->state == kTaken) return nullptr;
  const Backends known = with_plugins(registry().backends, plugins);
  const Backends candidates = with_plugins(backends_, plugins, name_);

  if (purpose == Purpose::kQuestion || (call != nullptr && call->state == kClosed)) {
    // The built-in backend that would take the call if every plug-in declined it.
    if (purpose == Purpose::kQuestion && !any_runs(backends_, device) && any_runs(candidates, device))
      return nullptr;
    const auto requested = [&](const Registration& row) { return row.backend->name == request.backend; };
    if (std::ranges::any_of(plugins, requested)) request = {};
    return record(backends_, select_backend(name_, backends_, known, device, request, declines));
  }

  if (call != nullptr) call->state = kClosed;
  bool taken = false;
  const auto answer = [&](std::size_t index) {
    const auto row = std::ranges::find(plugins, candidates[index], &Registration::backend);
    if (row == plugins.end()) return declines(find_backend(backends_, candidates[index]->name));
    std::string refusal = offer(*row, call, device.device, request);
    taken = refusal.empty();
    return refusal;
  };
  const Backend* chosen = record(candidates, select_backend(name_, candidates, known, device, request, answer));
  if (!taken) return chosen;
  call->state = kTaken;
  return nullptr;
}

std::vector<std::string> backend_names(Device device) {
  const DeviceInfo info = device_info(device);
  std::vector<std::string> names;
  for (const Backend* backend : with_plugins(registry().backends, rows_of(registrations()))) {
    const bool listed = std::ranges::find(names, backend->name) != names.end();
    if (backend->capability.holds(info) && !listed) names.emplace_back(backend->name);
  }
  return names;
}

std::vector<std::string> op_names() {
  std::vector<std::string> names;
  for (const RegisteredOp* op : registry().ops) names.emplace_back(op->name());
  std::ranges::sort(names);
  return names;
}

void set_backend(std::string_view name) {
  const Backends known = with_plugins(registry().backends, rows_of(registrations()));
  registry().pin = name.empty() ? nullptr : &require_backend(known, name, "set_backend");
}

std::string last_backend(std::string_view op) {
  const Backend* last = require_op(op).last();
  return last == nullptr ? "" : std::string(last->name);
}

BackendChoice explain_backend(std::string_view op, Device device) {
  const RegisteredOp& found = require_op(op);
  const Request request = found.request({});
  const Registrations plugins = registrations();
  const Backends candidates = with_plugins(found.backends(), rows_of(plugins), op);
  const Selection selection =
      select_backend(op, candidates, with_plugins(registry().backends, rows_of(plugins)), device_info(device),
                     request, [](std::size_t) { return std::string(); });
  const Backend& backend = *candidates[selection.index];
  BackendChoice choice{std::string(backend.name), selection.warning};
  if (choice.reason.empty()) {
    choice.reason = request.backend.empty()
                        ? concat("rank ", backend.rank, ", the best of its backends that run on this device")
                        : concat("asked for by ", request.source);
  }
  return choice;
}

void set_warning_handler(std::function<void(const std::string&)> handler) {
  const std::scoped_lock lock(registry().warning_mutex);
  registry().warning_handler = std::move(handler);
}

}  // namespace warpsmith
