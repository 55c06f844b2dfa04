// Registers and calls a compiled plug-in with no Python: example_plugin_caller libwarpsmith_ffi.so libcpp_swiglu.so

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <array>
#include <cstdint>
#include <exception>
#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "expected the paths of libwarpsmith_ffi.so and of the plug-in\n";
    return 2;
  }
  const auto warpsmith = tvm::ffi::Module::LoadFromFile(argv[1]);
  const auto plugin = tvm::ffi::Module::LoadFromFile(argv[2]);
  // Globals must not outlive the library that holds their code.
  tvm::ffi::Function::GetGlobalRequired("ffi.ModuleGlobalsAdd")(plugin);
  const auto function = [&](const char* name) { return warpsmith->GetFunction(name).value(); };

  // Name, op, functions, device, lowest and highest compute capability, a missing module, and rank.
  function("add_plugin")("cpp", "swiglu", "swiglu_forward=example.swiglu_forward", "cpu", 0, 0, "", 200);

  using Pair = std::array<float, 2>;
  Pair gate{0, 1};
  Pair up{2, 2};
  Pair y{};
  std::int64_t size = 2;
  std::int64_t stride = 1;
  const auto view = [&](Pair& x) {
    return DLTensor{x.data(), {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, &stride, 0};
  };
  std::array views{view(gate), view(up), view(y)};
  function("swiglu_forward")(&views.at(0), &views.at(1), &views.at(2), 1.0, 1.0, "cpp");
  std::cout << "y " << y[0] << ' ' << y[1] << " on " << function("last_backend")("swiglu").cast<std::string>()
            << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
