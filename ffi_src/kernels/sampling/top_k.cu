// A team scans each row, and its first block writes the best k as the search lists them.
#include "kernels/sampling/top_k.h"
#include "kernels/selection/search.cuh"
#include "kernels/selection/team_launch.cuh"

namespace jaxdecode {
namespace {

using namespace selection;

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) TopKKernel(const TopKArgs args) {
  auto& shared = DynamicShared<SearchStorage>();
  const uint32_t index = team::Index();
  const RowView view = ViewOf<T>(args.x, index);
  const MaxKey best = team::Reduce(shared.team, Scan<T>(shared, view).Run());

  const T* x = static_cast<const T*>(view.logits);
  const Range all{LowestKey(-INFINITY), HighestKey(ValueOf(best.key))};
  ForBest(shared, Tokens<T>{shared}, args.k, all,
          [&](const Key* keys, uint32_t count, uint32_t first) {
            for (uint32_t i = threadIdx.x; i < count; i += kThreads) {
              // The key has lost the sign of a zero and the payload of a NaN.
              static_cast<T*>(args.values[index])[first + i] = x[IdOf(keys[i])];
              args.indices[index][first + i] = IdOf(keys[i]);
            }
          });
}

}  // namespace

cudaError_t LaunchTopK(const TopKArgs& args, int64_t rows, cudaStream_t stream) {
  if (args.k == 0) return cudaSuccess;
  return WithFloatType(args.x.type, [&](auto type) {
    return LaunchTeams(TopKKernel<decltype(type)>, sizeof(SearchStorage), rows,
                       {UsefulBlocks(args.x.width)}, stream, args);
  });
}

}  // namespace jaxdecode
