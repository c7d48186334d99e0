# Sets CMAKE_CUDA_ARCHITECTURES: the CUDAARCHS environment variable, or else every supported card.
if(DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
  return()
endif()

# 8.6 code also serves 8.9. The PTX of 9.0 serves cards newer than any listed here.
set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 90)
execute_process(COMMAND ${JAXDECODE_NVCC} --list-gpu-code OUTPUT_VARIABLE known
                COMMAND_ERROR_IS_FATAL ANY)
foreach(blackwell 100 120)
  if(known MATCHES "sm_${blackwell}")
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${blackwell}-real)
  endif()
endforeach()
