# Enables CUDA for the cards in the CUDAARCHS environment variable, or else every supported card.
set(chosen "$ENV{CUDAARCHS}")
foreach(architecture IN LISTS chosen)
  if(architecture MATCHES "^([0-9]+)" AND CMAKE_MATCH_1 LESS 80)
    message(FATAL_ERROR "jaxdecode: the kernels need compute capability 8.0 or later, written as "
            "80, but CUDAARCHS is ${chosen}. JAXDECODE_CUDA=0 installs without them.")
  endif()
endforeach()

if(chosen)
  set(CMAKE_CUDA_ARCHITECTURES ${chosen})
else()
  # 8.6 code also serves 8.9. The PTX of 9.0 serves cards newer than any listed here.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 90)
endif()
# With a static runtime the module needs no CUDA library, and imports without a GPU.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

if(NOT chosen AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
endif()
# Every driver that runs CUDA 13 can unpack this. Some that run CUDA 12 cannot.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  string(APPEND CMAKE_CUDA_FLAGS " --compress-mode=size")
endif()
