// Plans launches on a mock of the CUDA runtime, whose card has room for 256 blocks.
//
//   plan_teams ROWS [REFUSED SIZE...]
//
// It prints the plan's status, the team's size, and the error that the runtime is left with.
#include <cstdio>
#include <cstdlib>
#include <set>
#include <utility>

#include "kernels/selection/team_launch.cuh"

namespace {

std::set<unsigned> refused;
cudaError_t last_error = cudaSuccess;

}  // namespace

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = 1, cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  return attributes->ptxVersion = 90, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* teams, const void*,
                                           const cudaLaunchConfig_t* config) {
  const unsigned size = config->attrs[0].val.clusterDim.y;
  *teams = 256 / size;
  return refused.count(size) ? last_error = cudaErrorInvalidClusterSize : cudaSuccess;
}

int main(int count, char** arguments) {
  for (int i = 2; i < count; ++i) refused.insert(atoi(arguments[i]));
  jaxdecode::LaunchShape shape;
  const cudaError_t status =
      jaxdecode::selection::PlanTeams(nullptr, 0, atoi(arguments[1]), {16}, &shape);
  printf("%d %u %d\n", status, shape.cluster, last_error);
}
