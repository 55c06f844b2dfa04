add_library(cpp_swiglu MODULE cpp_swiglu.cpp)
target_link_libraries(cpp_swiglu PRIVATE tvm_ffi::header tvm_ffi::shared)

add_executable(example_plugin_caller cpp_caller.cpp)
target_link_libraries(example_plugin_caller PRIVATE tvm_ffi::header tvm_ffi::shared)
add_test(NAME example_plugin_caller
         COMMAND example_plugin_caller $<TARGET_FILE:warpsmith_ffi> $<TARGET_FILE:cpp_swiglu>)
set_tests_properties(example_plugin_caller PROPERTIES PASS_REGULAR_EXPRESSION "y 0 1.46212 on cpp")
