# Sets `variable` to where a Python distribution has installed `path`, or to nothing.
function(find_in_wheel variable distribution path)
  find_package(Python COMPONENTS Interpreter QUIET)
  set(found "")
  if(Python_FOUND)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c
              "import importlib.metadata as m; print(m.distribution('${distribution}').locate_file('${path}'))"
      OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()
