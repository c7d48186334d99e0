// Where a cut lies, from one coarse histogram of a row's summaries and with no second read.
#pragma once

#include "kernels/selection/scan.cuh"

namespace jaxdecode::selection {
namespace detail {

constexpr uint32_t kLaneCounts = 4, kCounts = kLaneCounts * kLanes;

JD_INLINE uint32_t* EmptyCounts() {
  uint32_t* counts = reinterpret_cast<uint32_t*>(GetShared().counts);
  if (threadIdx.x < kCounts) counts[threadIdx.x] = 0;
  __syncthreads();
  return counts;
}

// The first warp's: the team's counts, neighbouring ones in a lane. They travel in one word, and a
// count too large for that is too large to be of use.
JD_INLINE void TeamCounts(uint32_t (&counts)[kLaneCounts]) {
  const uint4 own = GetShared().counts[Lane()];
  const uint32_t full = 0xffffu >> (32 - __clz(team::Size() - 1));
  const Word packed = team::SumByLane(Word{min(own.x, full) | min(own.y, full) << 16} |
                                      Word{min(own.z, full) | min(own.w, full) << 16} << 32);
  for (int i = 0; i < kLaneCounts; ++i) counts[i] = packed >> 16 * i & 0xffff;
}

}  // namespace detail

// A key with at least `k` of the source's at or above it, or else all that are in `range`, and at
// most `most`. Zero if the histogram cannot tell. Its bins widen with the distance from the best,
// 16 to an octave, and the last takes all that is left.
template <typename Source>
JD_INLINE Key GuessByCount(Source source, Range range, uint32_t k, uint32_t most) {
  using detail::kCounts, detail::kLaneCounts;
  constexpr float kNearest = 0.5f;
  constexpr uint32_t kNearestBits = 0x3f000000, kShift = 19;
  uint32_t* counts = detail::EmptyCounts();
  const float top = ValueOf(range.hi);
  source.Visit(range, [&](Key, float value) {
    // Rounding away from the top keeps a bin's far edge a true bound.
    const float distance = __fadd_ru(__fadd_ru(top, -value), kNearest);
    const uint32_t bin = (__float_as_uint(distance) - kNearestBits) >> kShift;
    atomicAdd(counts + min(bin, kCounts - 1), 1);
  });

  return team::ByFirstWarp([&]() -> Key {
    uint32_t through[kLaneCounts];
    detail::TeamCounts(through);
    Accumulate(through);
    uint32_t reached = ~0u;  // the count through a bin, then the bin
    for (int i = kLaneCounts - 1; i >= 0; --i) {
      if (through[i] >= k) reached = through[i] * kCounts + kLaneCounts * Lane() + i;
    }
    reached = __reduce_min_sync(kAllLanes, reached);
    if (reached == ~0u) return range.lo;
    if (reached / kCounts > most) return 0;
    if (reached % kCounts == kCounts - 1) return range.lo;
    const float edge = __uint_as_float(kNearestBits + ((reached % kCounts + 1) << kShift));
    return max(range.lo, LowestKey(__fadd_rd(top, kNearest - edge)));
  });
}

// Keys that fit in a list, and are likely to hold the one below which the scanned row weighs
// `dropped` times its best token. They reach the best if that adds few. Zeros if there is no guess.
// It must come before any list, which overwrites the scan's sums.
JD_INLINE Range GuessByMass(const Masses& masses, float dropped) {
  using detail::kCounts, detail::kLaneCounts;
  // The lightest bin is first, so that small sums are not lost in large ones.
  constexpr float kPerOctave = 4;
  const auto ratio_under = [](int bin) {
    return Exp2((bin - static_cast<int>(kCounts)) / kPerOctave);
  };
  uint32_t* counts = detail::EmptyCounts();
  const auto count = [&](float octaves, uint32_t tokens) {
    const float bin = kCounts + octaves * kPerOctave;
    if (bin >= 0) atomicAdd(counts + static_cast<int>(fminf(bin, kCounts - 1)), tokens);
  };
  detail::Units(ScannedRow()).ForSummaries(GetShared().sums, [&](int, float2 sum, bool real) {
    const float best = real ? (sum.x - masses.top()) * masses.rate() : -INFINITY;
    count(best, 1);
    count(best + __log2f((sum.y - 1) / kRestTokens), kRestTokens);
  });

  return team::ByFirstWarp([&]() -> Range {
    uint32_t tokens[kLaneCounts];
    float mass[kLaneCounts];
    detail::TeamCounts(tokens);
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
    if (near > kMaxListed) return {};
    const bool whole = kept <= kDirectSort || not_ahead == kCounts;
    const float hi = whole ? masses.top() : masses.ValueAt(ratio_under(not_ahead));
    return {LowestKey(fminf(hi, masses.ValueAt(ratio_under(below)))), HighestKey(hi)};
  });
}

}  // namespace jaxdecode::selection
