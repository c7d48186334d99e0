// A row's distribution: all that it takes to give any token's log-probability.
//
// That of a row with no filter comes from its total. That of a filtered row comes from the exact
// masses of its kept tokens. The sampler takes its log-probabilities from the same two sums.
#pragma once

#include "kernels/selection/total.cuh"

namespace jaxdecode::selection {

// As constructed, it is an invalid row's.
struct Distribution {
  Key cut = ~Key{0};
  float top = NAN, temperature = NAN;
  float log_mass = NAN;  // NaN in a greedy row too
  float entropy = NAN;

  JD_INLINE static Distribution Greedy(Key best) { return {best, ValueOf(best), 0, NAN, 0}; }

  // Over the tokens down to `cut`, from their sums.
  JD_INLINE static Distribution Of(Moments sums, float temperature, Key cut) {
    const float log_mass = logf(sums.sum);
    return {cut, sums.top, temperature, log_mass, fmaf(-kLn2, sums.moment / sums.sum, log_mass)};
  }

  JD_INLINE bool valid() const { return !isnan(top); }
  JD_INLINE Range kept() const { return {cut, HighestKey(top)}; }

  JD_INLINE float Logprob(Key key) const {
    if (!valid()) return NAN;
    if (key < cut) return -INFINITY;
    return isnan(log_mass) ? 0 : LogprobOf(ValueOf(key), top, temperature, log_mass);
  }
};

// A warp's: the distribution of a row with no filter. `table` is any total's of the same values.
template <typename T, typename Sums>
JD_INLINE Distribution Unfiltered(const RowView& view, Moments total, float temperature,
                                  const TotalStorage<Sums>& table) {
  if (!IsValid(total.top, temperature)) return {};
  if (!IsGreedy(total.top, temperature)) {
    return Distribution::Of(total, temperature, AllowedUpTo(total.top).lo);
  }
  uint32_t first = ~0u, id = ~0u;
  ForLaneUnits(view, [&](int, uint32_t unit, bool real) {
    if (real && table[unit].top == total.top) first = min(first, unit);
  });
  uint32_t tile = __reduce_min_sync(kAllLanes, first) * view.unit_tiles;
#pragma unroll 1
  for (; id == ~0u && tile < view.tiles; ++tile) {
    id = Reader<T>(view).FirstWithValueOf(HighestKey(total.top), tile);
  }
  return Distribution::Greedy(MakeKey(total.top, id));
}

// The first block's: writes a row's ranking, a stretch at a time.
class RankingWriter {
 public:
  JD_INLINE RankingWriter(const Ranking& ranking, uint32_t row, const Distribution& distribution)
      : tokens_(ranking.tokens + size_t{row} * ranking.size),
        logprobs_(ranking.logprobs + size_t{row} * ranking.size),
        size_(ranking.size),
        distribution_(distribution) {}

  // Serves as ForBest's `emit`.
  JD_INLINE void operator()(const Key* keys, uint32_t count, uint32_t first) const {
    for (uint32_t i = threadIdx.x; i < count; i += kThreads) Write(first + i, keys[i]);
  }

  JD_INLINE void Write(uint32_t rank, Key key) const {
    tokens_[rank] = IdOf(key), logprobs_[rank] = distribution_.Logprob(key);
  }

  JD_INLINE void PadFrom(uint32_t rank) const {
    for (rank += threadIdx.x; rank < size_; rank += kThreads) {
      tokens_[rank] = -1, logprobs_[rank] = -INFINITY;
    }
  }

 private:
  int32_t* tokens_;
  float* logprobs_;
  uint32_t size_;
  Distribution distribution_;
};

}  // namespace jaxdecode::selection
