// Adds a few tokens to each row's history. A warp takes a row, and one lane of it does the work.
#include "kernels/core/launch.cuh"
#include "kernels/core/tuning.h"
#include "kernels/sampling/penalties.cuh"

namespace jaxdecode {
namespace {

// XLA may have dropped the alias.
JD_INLINE void CopyUnlessSame(const uint32_t* from, uint32_t* to, size_t words) {
  if (from == to) return;
  for (size_t i = threadIdx.x; i < words; i += kLanes) to[i] = from[i];
}

__global__ void __launch_bounds__(kLanes) RememberKernel(const RememberArgs args) {
  const uint32_t row = blockIdx.x;
  uint32_t* seen = args.new_seen[row];
  CopyUnlessSame(args.seen[row], seen, args.words);
  if (args.places)
    CopyUnlessSame(args.tallies[row], args.new_tallies[row], size_t{2} * args.places);
  __syncwarp();
  if (threadIdx.x != 0) return;
  for (uint32_t i = 0; i < args.count; ++i) {
    const uint32_t id = args.tokens[row][i];  // a negative one is beyond every word
    if (id / 32 >= args.words) continue;
    atomicOr(seen + id / 32, 1u << id % 32);  // unlike a load, nothing waits for it
    if (!args.places) continue;
    TokenCount* table = reinterpret_cast<TokenCount*>(args.new_tallies[row]);
    TokenCount& tally = table[PlaceOf(id, table, args.places)];
    tally = {id, tally.count + 1};
  }
}

}  // namespace

cudaError_t LaunchRemember(const RememberArgs& args, int64_t rows, cudaStream_t stream) {
  return Launch(RememberKernel, {dim3(rows), dim3(kLanes)}, stream, args);
}

}  // namespace jaxdecode
