// A guess says where a cut is likely to lie, with no second read of the row.
//
// It counts the summaries in a coarse histogram, which is small enough for the blocks to add up in
// one exchange. A guess by count is a true bound. A guess by mass is not, so its caller checks it.
#pragma once

#include "kernels/selection/search_storage.cuh"

namespace jaxdecode::selection {
namespace detail {

constexpr uint32_t kLaneCounts = 4, kCounts = kLaneCounts * kLanes;

JD_INLINE uint32_t* EmptyCounts(SearchStorage& shared) {
  uint32_t* counts = reinterpret_cast<uint32_t*>(shared.counts);
  if (const uint32_t i = Thread(); i < kCounts) counts[i] = 0;
  __syncthreads();
  return counts;
}

// The first warp's: the team's counts, neighbouring ones in a lane. They travel in one word, and a
// count too large for that is too large to be of use.
JD_INLINE void TeamCounts(SearchStorage& shared, uint32_t (&counts)[kLaneCounts]) {
  const uint4 own = shared.counts[Lane()];
  const uint32_t full = 0xffffu >> (32 - __clz(team::Size() - 1));
  const Word packed =
      team::SumByLane(shared.team, Word{min(own.x, full) | min(own.y, full) << 16} |
                                       Word{min(own.z, full) | min(own.w, full) << 16} << 32);
  for (int i = 0; i < kLaneCounts; ++i) counts[i] = packed >> 16 * i & 0xffff;
}

}  // namespace detail

// A key with at least `k` of the source's at or above it, or else all that are in `range`, and at
// most `most`. Zero if the histogram cannot tell. Its bins widen with the distance from the best,
// and the last takes all that is left.
template <typename Source>
JD_INLINE Key GuessByCount(SearchStorage& shared, Source source, Range range, uint32_t k,
                           uint32_t most) {
  using detail::kCounts, detail::kLaneCounts;
  constexpr uint32_t kShift = 23 - kOctaveBits;
  const uint32_t nearest_bits = __float_as_uint(kNearestDistance);
  uint32_t* counts = detail::EmptyCounts(shared);
  const float top = ValueOf(range.hi);
  source.Visit(range, [&](Key, float value) {
    // Rounding away from the top keeps a bin's far edge a true bound.
    const float distance = __fadd_ru(__fadd_ru(top, -value), kNearestDistance);
    const uint32_t bin = (__float_as_uint(distance) - nearest_bits) >> kShift;
    atomicAdd(counts + min(bin, kCounts - 1), 1);
  });

  return team::ByFirstWarp(shared.team, [&]() -> Key {
    uint32_t through[kLaneCounts];
    detail::TeamCounts(shared, through);
    Accumulate(through);
    uint32_t reached = ~0u;  // the count through a bin, then the bin
    for (int i = kLaneCounts - 1; i >= 0; --i) {
      if (through[i] >= k) reached = through[i] * kCounts + kLaneCounts * Lane() + i;
    }
    reached = __reduce_min_sync(kAllLanes, reached);
    if (reached == ~0u) return range.lo;
    if (reached / kCounts > most) return 0;
    if (reached % kCounts == kCounts - 1) return range.lo;
    const float edge = __uint_as_float(nearest_bits + ((reached % kCounts + 1) << kShift));
    return max(range.lo, LowestKey(__fadd_rd(top, kNearestDistance - edge)));
  });
}

// Keys that fit in a list, and are likely to hold the one below which the scanned row weighs
// `dropped` times its best token. They reach the best if that adds few. Zeros if there is no guess.
// It must come before any list, which overwrites the scan's sums.
JD_INLINE Range GuessByMass(SearchStorage& shared, const Masses& masses, float dropped) {
  using detail::kCounts, detail::kLaneCounts;
  // The lightest bin is first, so that small sums are not lost in large ones.
  const auto ratio_under = [](int bin) {
    return Exp2((bin - static_cast<int>(kCounts)) / kMassBinsPerOctave);
  };
  uint32_t* counts = detail::EmptyCounts(shared);
  const auto count = [&](float octaves, uint32_t tokens) {
    const float bin = kCounts + octaves * kMassBinsPerOctave;
    if (bin >= 0) atomicAdd(counts + static_cast<int>(fminf(bin, kCounts - 1)), tokens);
  };
  ForSummaries(Units(shared.row()), shared.sums, [&](int, float2 sum, bool real) {
    const float best = real ? (sum.x - masses.top()) * masses.rate() : -INFINITY;
    count(best, 1);
    count(best + __log2f((sum.y - 1) / kRestTokens), kRestTokens);
  });

  return team::ByFirstWarp(shared.team, [&]() -> Range {
    uint32_t tokens[kLaneCounts];
    float mass[kLaneCounts];
    detail::TeamCounts(shared, tokens);
    // Each token counts as the heaviest of its bin, which errs toward listing more.
    for (int i = 0; i < kLaneCounts; ++i)
      mass[i] = tokens[i] * ratio_under(kLaneCounts * Lane() + i + 1);
    Accumulate(mass);
    uint32_t below = 0, not_ahead = 0, kept = 0, near = 0;  // bins, then tokens
    float before = __shfl_up_sync(kAllLanes, mass[kLaneCounts - 1], 1);
    if (Lane() == 0) before = 0;
    for (int i = 0; i < kLaneCounts; before = mass[i++]) {
      const bool low = mass[i] <= dropped, high = before >= dropped * kGuessMargin;
      below += low, not_ahead += !high;
      kept += low ? 0 : tokens[i], near += low || high ? 0 : tokens[i];
    }
    const auto all = [](uint32_t own) { return __reduce_add_sync(kAllLanes, own); };
    below = all(below), not_ahead = all(not_ahead), kept = all(kept), near = all(near);
    // Summaries say little of a nucleus that takes several tokens from each group.
    const uint32_t groups = shared.row().tiles * kLanes;
    if (near > kMaxListed || kept > max(kListCapacity, kMaxGuessedPerGroup * groups)) return {};
    const bool whole = kept <= kDirectSort || not_ahead == kCounts;
    const float hi = whole ? masses.top() : masses.ValueAt(ratio_under(not_ahead));
    return {LowestKey(fminf(hi, masses.ValueAt(ratio_under(below)))), HighestKey(hi)};
  });
}

}  // namespace jaxdecode::selection
