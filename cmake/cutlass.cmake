# Finds the CUTLASS headers that the Hopper GEMM is written with, and sets warpsmith_with_cutlass.

find_in_wheel(cutlass_wheel nvidia-cutlass cutlass_library)
# pip builds in a temporary environment, so a path that was found is not cached.
find_path(WARPSMITH_CUTLASS_INCLUDE cute/arch/mma_sm90_gmma.hpp HINTS "${cutlass_wheel}/source/include" NO_CACHE)

set(warpsmith_with_cutlass OFF)
if(EXISTS "${WARPSMITH_CUTLASS_INCLUDE}/cute/arch/mma_sm90_gmma.hpp")
  set(warpsmith_with_cutlass ON)
else()
  set(severity WARNING)
  if(WARPSMITH_WERROR)
    set(severity FATAL_ERROR)
  endif()
  message(${severity} "warpsmith: CUTLASS 4.2's headers were not found, and without them products take slower "
                      "portable kernels. Install nvidia-cutlass with pip, or set WARPSMITH_CUTLASS_INCLUDE.")
endif()
