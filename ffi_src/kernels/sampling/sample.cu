#include "kernels/sampling/sample_row.cuh"

namespace jaxdecode {
namespace {

using namespace selection;

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) SampleKernel(const SampleArgs args) {
  SampleRow<T, /*kExtras=*/false>(DynamicShared<SampleStorage>(), args);
}

}  // namespace

cudaError_t LaunchSample(const SampleArgs& args, int64_t rows, cudaStream_t stream) {
  return WithFloatType(args.filter.logits.type, [&](auto type) {
    return LaunchTeams(SampleKernel<decltype(type)>, sizeof(SampleStorage), rows,
                       SampleWork(args.filter), stream, args);
  });
}

}  // namespace jaxdecode
