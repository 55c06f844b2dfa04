// SwiGLU's forward pass on the CPU, as a compiled plug-in. It needs TVM FFI, and nothing of warpsmith.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <cmath>
#include <cstdint>

namespace {

using tvm::ffi::Any;
using tvm::ffi::Function;
using tvm::ffi::Tensor;

float* floats(const Tensor& x) {
  return reinterpret_cast<float*>(static_cast<char*>(x.data_ptr()) + x.byte_offset());
}

// Returns nothing, or why it declines. On a GPU it would launch on TVMFFIEnvGetStream(kDLCUDA, device index).
Any forward(const Tensor& gate, const Tensor& up, const Tensor& y, float gate_multiplier, float down_multiplier) {
  if (!gate.IsContiguous() || !up.IsContiguous() || !y.IsContiguous()) return "it takes contiguous tensors";
  for (std::int64_t i = 0, count = y.numel(); i < count; ++i) {
    const float scaled = floats(gate)[i] * gate_multiplier;
    floats(y)[i] = scaled / (1.0F + std::exp(-scaled)) * floats(up)[i] * down_multiplier;
  }
  return nullptr;
}

// Returns the function for a configuration, which then gets all its calls. This is where one would compile.
Any resolve(const Tensor& gate, const Tensor& /*up*/, const Tensor& /*y*/, float /*gate_multiplier*/,
            float /*down_multiplier*/) {
  if (gate.dtype().code != kDLFloat || gate.dtype().bits != 32) return "it takes float32";
  return Function::FromTyped(forward);
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() { Function::SetGlobal("example.swiglu_forward", Function::FromTyped(resolve)); }
