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
    if (temperature > kMaxTemperature) temperature = kMaxTemperature;
    top_p = args.top_p.value_or(row, 1.0f), min_p = args.min_p.value_or(row, 0.0f);
    const int32_t k = args.top_k.value_or(row, 0);
    top_k = k > 0 && k < args.logits.width ? k : 0;
  }

  JD_INLINE bool Valid(float top) const {
    return IsValid(top, temperature) && !isnan(top_p) && min_p >= 0 && min_p <= 1;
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

// The tokens that a row keeps.
struct Kept {
  // Either the first block holds them, each thread those from `first` to `end`...
  bool listed = false;
  const Key* keys = nullptr;
  uint32_t first = 0, end = 0;
  // ...or the whole team knows the last of them, and their mass unless that is zero.
  Key last = 0;
  Weight mass = 0;
};

namespace detail {

// The k-th best key, and the mass down to it.
template <typename T>
JD_RARE Both<MaxKey, Sum> CutByCount(uint32_t k, Masses masses) {
  Range kept = AllowedUpTo(masses.top());
  if (const Bracket bracket = FindByCount(Tokens<T>{}, kept, k, kListCapacity); bracket.inside) {
    const uint32_t count = GatherRarely(Tokens<T>{}, bracket.range);
    const MaxKey cut{team::Leads() ? SortGathered(count)[k - bracket.ahead - 1] : 0};
    kept.lo = team::Reduce(cut).key;
  }
  Sum mass;
  Tokens<T>{}.Visit(kept, [&](Key, float value) { mass.weight += masses(value); });
  return {{kept.lo}, team::Reduce(mass)};
}

// A block's: applies top-p and min-p to sorted keys with mass `ahead` before them. A `total` of
// zero means that they are all that top-k kept. The mass returned is the thread's own share.
JD_INLINE Kept KeepListed(const Key* keys, uint32_t count, Weight ahead, Weight total,
                          const Settings& settings, const Masses& masses) {
  const uint32_t each = CeilDiv<uint32_t>(count, kThreads);
  Kept kept{true, keys, threadIdx.x * each, threadIdx.x * each};
  const uint32_t end = min(kept.first + each, count);
  Weight mine = 0, listed;
#pragma unroll 1
  for (uint32_t i = kept.first; i < end; ++i) mine += masses(ValueOf(keys[i]));
  ahead += team::BlockExclusiveSum(mine, &listed);
  const Weight target = settings.Target(total ? total : listed);
  const Key floor = settings.MinPFloor(masses.top());
#pragma unroll 1
  for (; kept.end < end && ahead + kept.mass < target && keys[kept.end] >= floor; ++kept.end) {
    kept.mass += masses(ValueOf(keys[kept.end]));
  }
  return kept;
}

// Lists the tokens of `range` that lie near where the mass reaches top-p's share of `total`, and
// adds up those ahead. A small nucleus is listed whole. `range` becomes what was listed.
template <typename T>
JD_INLINE Gathered GatherNucleus(Range& range, Weight total, const Settings& settings,
                                 const Masses& masses) {
  const Tokens<T> tokens{};
  // Tokens lighter than this cannot add up to the share that top-p drops.
  const float light = __fdividef((1 - settings.top_p) * masses.ToRatio(total), tokens.size());
  range.lo = max(range.lo, LowestKey(masses.ValueAt(light * 0.99f)));
  const Range near = NarrowRoughly(tokens, masses, range, settings.top_p, total);

  const bool small = total / kSmallNucleus <= masses(ValueOf(near.lo));
  range = {near.lo, small ? range.hi : near.hi};
  const Gathered gathered = Gather(tokens, range, masses);
  if (gathered.count <= kListCapacity) return gathered;

  const Bracket exact = FindByMass(tokens, range, settings.Target(total) - gathered.ahead, masses);
  // If even all of them fall short of the target, all are ahead of an empty list.
  range = exact.inside ? exact.range : Range{range.lo, range.lo - 1};
  return {exact.inside ? GatherRarely(tokens, range) : 0, gathered.ahead + exact.ahead};
}

}  // namespace detail

template <typename T>
JD_INLINE Kept Filter(const Settings& settings, const Masses& masses) {
  Range range = AllowedUpTo(masses.top());
  const uint32_t k = settings.top_k;
  const Key* keys = nullptr;
  Gathered list{};
  Weight total = 0;
  if (k != 0 && k <= kMaxListed) {
    const auto remember = [&](const Key* best, uint32_t, uint32_t) { keys = best; };
    list.count = ForBest(Tokens<T>{}, k, range, remember);
  } else {
    if (k != 0) {
      const auto cut = detail::CutByCount<T>(k, masses);
      range.lo = cut.first.key, total = cut.second.weight;
    } else if (settings.top_p < 1) {
      total = TotalMass(masses);
    }
    const Key floor = settings.MinPFloor(masses.top());
    if (settings.top_p >= 1) {
      return {false, nullptr, 0, 0, max(range.lo, floor), floor > range.lo ? 0 : total};
    }
    range.lo = max(range.lo, floor);
    list = detail::GatherNucleus<T>(range, total, settings, masses);
    if (team::Leads()) keys = SortGathered(list.count);
  }

  Kept kept{true};
  if (team::Leads()) {
    kept = detail::KeepListed(keys, list.count, list.ahead, total, settings, masses);
  }
  if (list.ahead == 0) return kept;

  // The highest complement is the lowest key.
  const MaxKey last{~(kept.first < kept.end ? keys[kept.end - 1] : range.hi + 1)};
  const auto all = team::Reduce(Both<MaxKey, Sum>{last, {kept.mass}});
  return {false, nullptr, 0, 0, ~all.first.key, list.ahead + all.second.weight};
}

}  // namespace jaxdecode::selection
