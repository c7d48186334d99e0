# Builds the CUDA extension. cmake/backend.py chooses nvcc, and skips this file where there is none.
cmake_minimum_required(VERSION 3.24...3.31)
project(jaxdecode LANGUAGES CXX)
include(cmake/Cuda.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})

function(ask_python variable code)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${answer} PARENT_SCOPE)
endfunction()
ask_python(nanobind_DIR "import nanobind; print(nanobind.cmake_dir())")
ask_python(jaxlib_root "import jaxlib; print(jaxlib.__path__[0])")
ask_python(jaxlib_version "import jaxlib.version as v; print(v.__version__)")
find_package(nanobind CONFIG REQUIRED)

# Leaves a report of each kernel's registers and spills, for scripts/budgets.py.
list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER
     ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/record_ptxas.py)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ffi_src/handlers/*.cc ffi_src/kernels/*.cu)
nanobind_add_module(_cuda STABLE_ABI NOMINSIZE ffi_src/module.cc ${sources})
set_target_properties(_cuda PROPERTIES CXX_STANDARD 17 CUDA_STANDARD 17
                      CUDA_VISIBILITY_PRESET hidden)
target_include_directories(_cuda PRIVATE ffi_src)
target_include_directories(_cuda SYSTEM PRIVATE ${jaxlib_root}/include
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(ffi_src/module.cc PROPERTIES COMPILE_DEFINITIONS
  "JAXDECODE_JAXLIB=\"${jaxlib_version}\";JAXDECODE_ARCHITECTURES=\"${architectures}\"")

install(TARGETS _cuda LIBRARY DESTINATION jaxdecode/_ffi)
