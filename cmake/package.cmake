# What `cmake --install` gives to C++ programs: the library, its headers, and a package for find_package(warpsmith).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/warpsmith)
install(TARGETS warpsmith EXPORT warpsmith INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/warpsmith TYPE INCLUDE)
# The library's dependencies are all private, so its target is the whole package.
install(EXPORT warpsmith NAMESPACE warpsmith:: FILE warpsmithConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(warpsmithConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/warpsmithConfigVersion.cmake DESTINATION ${package_folder})
