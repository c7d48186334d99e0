// Finds each row's cut as the sampler does, then writes the row.
#include "kernels/selection/filter.cuh"

namespace jaxdecode {
namespace {

using namespace selection;

struct NoDraw {
  JD_INLINE void Restart() {}
  template <typename... Tokens>
  JD_INLINE void Offer(const Tokens&...) {}
};

template <typename T>
JD_INLINE Key LastKept(const Settings& settings, const Masses& masses) {
  NoDraw none;
  const Kept kept = Filter<T>(settings, masses, none);
  // The highest complement is the lowest key.
  const MaxKey complement{~(kept.first < kept.end ? kept.keys[kept.end - 1] : kept.last)};
  return kept.listed ? ~team::Reduce(complement).key : kept.last;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    FilterLogitsKernel(const FilterLogitsArgs args) {
  const uint32_t index = team::Index();
  Scan<T> pass(ViewOf<T>(args.filter.logits, index));
  const Settings settings(LoadNumbers(args.filter, index), args.filter.logits.width);

  const float rate = RateOf(settings.temperature);
  const bool summed = settings.NeedsTotal();
  const auto add = [&](Stage stage, const Group& x, float largest, Normaliser& sum) {
    if (stage == Stage::kMasked && summed) sum.Add(x, largest, rate);
  };
  const MaxKey best = team::Reduce(pass.Run(add, /*bans=*/summed));
  const float top = ValueOf(best.key);

  Key cut = ~Key{0};
  float divisor = 1;
  const bool valid = settings.Valid(top);
  if (valid && settings.Greedy(top)) {
    cut = MakeKey(top, BestId<T>(best));
  } else if (valid) {
    cut = settings.KeepsAll() ? 0 : LastKept<T>(settings, Masses(top, rate, ScannedRow().width));
    divisor = settings.temperature;
  }

  WriteRow<T>(args.out[index], args.filter.logits.width, [&](uint32_t id, float value) {
    if (!valid) return NAN;
    return MakeKey(value, id) >= cut ? value / divisor : -INFINITY;
  });
}

}  // namespace

cudaError_t LaunchFilterLogits(const FilterLogitsArgs& args, int64_t rows, cudaStream_t stream) {
  const Logits& logits = args.filter.logits;
  return WithFloatType(logits.type, [&](auto type) {
    return LaunchTeams(FilterLogitsKernel<decltype(type)>, sizeof(Shared), rows,
                       {UsefulBlocks(logits.width)}, stream, args);
  });
}

}  // namespace jaxdecode
