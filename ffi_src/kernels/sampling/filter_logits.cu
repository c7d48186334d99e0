// Finds each row's cut as the sampler does, then writes the row.
#include "kernels/sampling/sample.h"
#include "kernels/selection/filter.cuh"
#include "kernels/selection/team_launch.cuh"

namespace jaxdecode {
namespace {

using namespace selection;

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    FilterLogitsKernel(const FilterLogitsArgs args) {
  auto& shared = DynamicShared<SearchStorage>();
  const uint32_t index = team::Index();
  Scan<T> pass(shared, ViewOf<T>(args.filter.logits, index));
  __shared__ Numbers numbers;
  LoadNumbers(numbers, args.filter, index);
  const Settings settings(numbers, args.filter.logits.width);

  const float rate = RateOf(settings.temperature);
  const MaxKey best = team::Reduce(shared.team, pass.Run({settings.NeedsRowMass(), rate}));
  const float top = ValueOf(best.key);

  Key cut = ~Key{0};
  float divisor = 1;
  const bool valid = settings.Valid(top);
  if (valid && settings.Greedy(top)) {
    cut = MakeKey(top, BestId<T>(shared.row(), best));
  } else if (valid) {
    cut = settings.KeepsAll() ? 0
                              : FindCut<T>(shared, settings, Masses(top, rate, shared.row().width));
    divisor = settings.temperature;
  }

  WriteRow<T>(shared.row(), args.out[index], args.filter.logits.width,
              [&](uint32_t id, float value) {
                if (!valid) return NAN;
                return MakeKey(value, id) >= cut ? value / divisor : -INFINITY;
              });
}

}  // namespace

cudaError_t LaunchFilterLogits(const FilterLogitsArgs& args, int64_t rows, cudaStream_t stream) {
  const Logits& logits = args.filter.logits;
  return WithFloatType(logits.type, [&](auto type) {
    return LaunchTeams(FilterLogitsKernel<decltype(type)>, sizeof(SearchStorage), rows,
                       {UsefulBlocks(logits.width)}, stream, args);
  });
}

}  // namespace jaxdecode
