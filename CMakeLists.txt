cmake_minimum_required(VERSION 3.24...3.31)
project(jax_sbgemm LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

nanobind_add_module(_native STABLE_ABI FREE_THREADED NOMINSIZE NB_SUPPRESS_WARNINGS
  ffi_src/axes.cc ffi_src/cpu_handler.cc ffi_src/cublas_handler.cc ffi_src/geam_handler.cc
  ffi_src/kernel_handler.cc ffi_src/libraries.cc ffi_src/module.cc)
target_compile_features(_native PRIVATE cxx_std_17)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_include_directories(_native SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

option(SBGEMM_WARNINGS_AS_ERRORS "Fail on any compiler warning" OFF)
set_target_properties(_native PROPERTIES COMPILE_WARNING_AS_ERROR ${SBGEMM_WARNINGS_AS_ERRORS})

install(TARGETS _native LIBRARY DESTINATION jax_sbgemm)
