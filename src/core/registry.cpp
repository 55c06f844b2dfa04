#include "core/registry.hpp"

#include <algorithm>
#include <cctype>
#include <iostream>
#include <mutex>
#include <set>
#include <utility>

#include "core/base.hpp"
#include "core/environment.hpp"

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

const RegisteredOp& require_op(std::string_view name) {
  const auto found = std::ranges::find(registry().ops, name, &RegisteredOp::name);
  if (found != registry().ops.end()) return **found;
  std::string names;
  for (const std::string& known : op_names()) names += concat(names.empty() ? "" : ", ", known);
  fail(ErrorKind::kValue, "op is '", name, "', expected one of: ", names);
}

}  // namespace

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

const Backend& RegisteredOp::choose(const DeviceInfo& device, std::string_view argument,
                                    const DeclineFunction& declines) const {
  const Selection selection =
      select_backend(name_, backends_, registry().backends, device, request(argument), declines);
  if (!selection.warning.empty()) warn_once(selection.warning);
  last_.store(backends_[selection.index], std::memory_order_relaxed);
  return *backends_[selection.index];
}

std::vector<std::string> backend_names(Device device) {
  const DeviceInfo info = device_info(device);
  std::vector<std::string> names;
  for (const Backend* backend : registry().backends) {
    if (backend->capability.holds(info)) names.emplace_back(backend->name);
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
  registry().pin = name.empty() ? nullptr : &require_backend(registry().backends, name, "set_backend");
}

std::string last_backend(std::string_view op) {
  const Backend* last = require_op(op).last();
  return last == nullptr ? "" : std::string(last->name);
}

BackendChoice explain_backend(std::string_view op, Device device) {
  const RegisteredOp& found = require_op(op);
  const Request request = found.request({});
  const Selection selection = select_backend(op, found.backends(), registry().backends, device_info(device),
                                             request, [](std::size_t) { return std::string(); });
  const Backend& backend = *found.backends()[selection.index];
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
