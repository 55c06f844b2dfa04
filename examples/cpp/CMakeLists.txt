add_executable(example_cross_entropy cross_entropy.cpp)
target_link_libraries(example_cross_entropy PRIVATE warpsmith::warpsmith)
add_test(NAME example_cross_entropy COMMAND example_cross_entropy)
set_tests_properties(example_cross_entropy PROPERTIES PASS_REGULAR_EXPRESSION
                     "loss 0.693147 on cpu\ngradient -0.5 0.5 0 0")
