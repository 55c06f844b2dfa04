# A project of its own, against an installed warpsmith:
#   cmake -S examples/cpp -B build/examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(warpsmith_examples LANGUAGES CXX)
enable_testing()

if(NOT TARGET warpsmith::warpsmith)
  find_package(warpsmith 0.1 REQUIRED)
endif()

add_executable(example_cross_entropy cross_entropy.cpp)
target_link_libraries(example_cross_entropy PRIVATE warpsmith::warpsmith)
add_test(NAME example_cross_entropy COMMAND example_cross_entropy)
set_tests_properties(example_cross_entropy PROPERTIES PASS_REGULAR_EXPRESSION
                     "loss 0.693147 on cpu\ngradient -0.5 0.5 0 0")

add_executable(example_moe moe.cpp)
target_link_libraries(example_moe PRIVATE warpsmith::warpsmith)
add_test(NAME example_moe COMMAND example_moe)

# warpsmith allocates nothing, so a program needs CUDA's runtime for its own memory and streams.
find_package(CUDAToolkit 13 QUIET)
if(CUDAToolkit_FOUND)
  target_link_libraries(example_moe PRIVATE CUDA::cudart_static)
endif()
target_compile_definitions(example_moe PRIVATE WITH_CUDA=$<BOOL:${CUDAToolkit_FOUND}>)
