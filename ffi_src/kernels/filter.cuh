// Which tokens of a row top-k, top-p and min-p keep.
//
// A small k needs one list of the best tokens, in which top-p and min-p are settled too. Otherwise
// the cuts are searched for one after the other, by count and then by mass.
#pragma once

#include "kernels/sample.h"
#include "kernels/selection/search.cuh"

namespace jaxdecode::selection {

struct Settings {
  float temperature, top_p, min_p;
  uint32_t top_k;  // 0 is off

  JD_INLINE Settings(const FilterArgs& args, uint32_t row) {
    temperature = *args.temperature[row];
    top_p = args.top_p.value_or(row, 1.0f), min_p = args.min_p.value_or(row, 0.0f);
    const int32_t k = args.top_k.value_or(row, 0);
    top_k = k > 0 && k < args.logits.width ? k : 0;
  }

  JD_INLINE bool Valid(float top) const {
    return IsValid(top, temperature) && !isnan(top_p) && min_p <= 1;
  }
  JD_INLINE bool Greedy(float top) const { return top_p <= 0 || IsGreedy(top, temperature); }
  JD_INLINE bool KeepsAll() const { return top_k == 0 && top_p >= 1 && min_p <= 0; }
  // Whether Filter will ask for the row's total mass.
  JD_INLINE bool NeedsTotal() const {
    return top_k == 0 && top_p > 0 && top_p < 1 && temperature != 0;
  }

  JD_INLINE Key MinPFloor(float top) const {
    if (min_p <= 0) return 0;
    return LowestKey(min_p == 1 ? top : __fadd_ru(top, temperature * logf(min_p)));
  }

  // A token is kept if the mass ahead of it is less than this.
  JD_INLINE Weight Target(Weight total) const {
    if (top_p >= 1) return ~Weight{0};
    return __double2ull_ru(static_cast<double>(top_p) * static_cast<double>(total));
  }
};

// How Filter has told its caller which tokens are kept.
struct Kept {
  enum { kByFirstBlock, kByTeam, kFromFloor } how;
  Key floor = 0;  // for kFromFloor, which leaves the sink alone: all keys from here up are kept
};

namespace detail {

// The k-th best key, and the mass down to it.
template <typename T>
JD_RARE Both<MaxKey, Sum> CutByCount(uint32_t k, Masses masses) {
  const Range all = AllowedUpTo(masses.top());
  Bracket bracket = FindByCount(Tokens<T>{}, all, k, kListCapacity);
  const bool reached = bracket.inside != 0;
  if (!reached) bracket.range.hi = all.lo;  // every token is then ahead of an empty list

  const Gathered gathered =
      Gather(Tokens<T>{}, bracket.range, all.hi, [&](Key, float value) { return masses(value); });
  MaxKey cut{all.lo};
  Sum mass{team::Leads() && threadIdx.x == 0 ? gathered.ahead : 0};
  if (team::Leads() && reached) {
    const Key* keys = SortGathered(gathered.count);
    const uint32_t kept = k - bracket.ahead;
    for (uint32_t i = threadIdx.x; i < kept; i += kThreads) mass.weight += masses(ValueOf(keys[i]));
    cut.key = keys[kept - 1];
  }
  return team::Reduce(Both<MaxKey, Sum>{cut, mass});
}

// A block's: applies top-p and min-p to sorted keys with mass `ahead` before them. A `total` of
// zero means that they are all that top-k kept.
template <typename Sink>
JD_INLINE void KeepListed(const Key* keys, uint32_t count, Weight ahead, Weight total,
                          const Settings& settings, const Masses& masses, Sink& sink) {
  const uint32_t each = CeilDiv<uint32_t>(count, kThreads);
  const uint32_t first = threadIdx.x * each, end = min(first + each, count);
  Weight mine = 0, listed;
#pragma unroll 1
  for (uint32_t i = first; i < end; ++i) mine += masses(ValueOf(keys[i]));
  ahead += team::BlockExclusiveSum(mine, &listed);
  if (first >= end) return;
  const Weight target = settings.Target(total ? total : listed);
  const Key floor = settings.MinPFloor(masses.top());
#pragma unroll 1
  for (uint32_t i = first; i < end && ahead < target && keys[i] >= floor; ++i) {
    sink(keys[i], ValueOf(keys[i]));
    ahead += masses(ValueOf(keys[i]));
  }
}

}  // namespace detail

// Gives `sink` each kept token of the scanned row once, on some thread, or else returns a floor.
template <typename T, typename Sink>
JD_INLINE Kept Filter(const Settings& settings, const Masses& masses, Sink& sink) {
  const Tokens<T> tokens{};
  Range range = AllowedUpTo(masses.top());
  const uint32_t k = settings.top_k;
  if (k != 0 && k <= kMaxBatch) {
    const Key* best = nullptr;
    const uint32_t count =
        ForBest(tokens, k, range, [&](const Key* keys, uint32_t, uint32_t) { best = keys; });
    if (team::Leads()) detail::KeepListed(best, count, 0, 0, settings, masses, sink);
    return {Kept::kByFirstBlock};
  }

  Weight total = 0;
  if (k != 0) {
    const auto cut = detail::CutByCount<T>(k, masses);
    range.lo = cut.first.key, total = cut.second.weight;
  }
  range.lo = max(range.lo, settings.MinPFloor(masses.top()));
  if (settings.top_p >= 1) return {Kept::kFromFloor, range.lo};
  if (k == 0) total = TotalMass(masses);

  // Tokens lighter than this cannot add up to the share that top-p drops.
  const float light = __fdividef((1 - settings.top_p) * masses.ToRatio(total), tokens.size());
  range.lo = max(range.lo, LowestKey(masses.ValueAt(light * 0.99f)));
  Range listed = NarrowRoughly(tokens, masses, range, settings.top_p, total);
  Weight ahead = 0;
  uint32_t count;
#pragma unroll 1
  while (true) {
    const Gathered gathered = Gather(tokens, listed, range.hi, [&](Key key, float value) {
      return sink(key, value), masses(value);
    });
    count = gathered.count, ahead += gathered.ahead;
    if (count <= kListCapacity) break;
    // Too many lie near the cut. If even all of them fall short of the target, none is listed.
    range = listed;
    const Bracket exact = FindByMass(tokens, range, settings.Target(total) - ahead, masses);
    listed = exact.inside ? exact.range : Range{range.lo, range.lo - 1};
  }
  if (team::Leads()) {
    detail::KeepListed(SortGathered(count), count, ahead, total, settings, masses, sink);
  }
  return {Kept::kByTeam};
}

}  // namespace jaxdecode::selection
