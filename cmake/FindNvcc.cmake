# Sets JAXDECODE_NVCC to the CUDA compiler, or to a false value for a pure-Python install.
# The environment variable JAXDECODE_CUDA=0 skips the kernels, and =1 insists on them.
unset(JAXDECODE_NVCC CACHE)
if("$ENV{JAXDECODE_CUDA}" STREQUAL "0")
  return()
endif()

if(DEFINED ENV{CUDACXX})
  set(JAXDECODE_NVCC $ENV{CUDACXX})
  return()
endif()

# PyPI's nvidia-cuda-nvcc lies in site-packages, which an isolated build hides from sys.path.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import sysconfig; print(sysconfig.get_path('platlib'))"
  OUTPUT_VARIABLE site_packages OUTPUT_STRIP_TRAILING_WHITESPACE)
find_program(JAXDECODE_NVCC nvcc NO_CACHE NO_CMAKE_SYSTEM_PATH
             HINTS $ENV{CUDA_HOME} $ENV{CUDA_PATH}
             PATHS /usr/local/cuda ${site_packages}/nvidia/cu13
             PATH_SUFFIXES bin)

if(NOT JAXDECODE_NVCC AND "$ENV{JAXDECODE_CUDA}" STREQUAL "1")
  message(FATAL_ERROR "JAXDECODE_CUDA=1, but no nvcc was found. Set CUDACXX to its path.")
endif()
