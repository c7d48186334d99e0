// Chooses the size of a launch's teams, which team.cuh defines.
//
// A few rows get many blocks each, to use the whole card, and many rows get one each. The size is
// the largest with which all rows still run at once, as the driver reports for each kernel.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/core/launch.cuh"
#include "kernels/core/tuning.h"

namespace jaxdecode::selection {

struct RowWork {
  int64_t useful_blocks;  // the most that one row can keep busy
  bool uneven = false;    // whether some rows may take far longer than the others
  bool awaits = false;    // whether the kernel calls AwaitPreviousKernel
};

// Shapes a launch of `rows` teams. Uneven rows may take two waves of larger teams.
cudaError_t PlanTeams(const void* kernel, size_t shared_bytes, int64_t rows, RowWork work,
                      LaunchShape* shape);

// As many blocks as give each warp one tile.
inline int64_t UsefulBlocks(int64_t width) { return CeilDiv<int64_t>(width, kTile * kWarps); }

template <typename Args>
cudaError_t LaunchTeams(void (*kernel)(Args), size_t shared_bytes, int64_t rows, RowWork work,
                        cudaStream_t stream, const Args& args) {
  LaunchShape shape;
  const cudaError_t status =
      PlanTeams(reinterpret_cast<const void*>(kernel), shared_bytes, rows, work, &shape);
  return status == cudaSuccess ? Launch(kernel, shape, stream, args) : status;
}

}  // namespace jaxdecode::selection
