// The filter: which tokens of a scanned row top-k, top-p and min-p keep.
//
// A small k needs one list of the best tokens, in which top-p and min-p are settled too. Otherwise
// the cuts are searched for one after the other, by count and then by mass. The nucleus is what
// top-p keeps. Of a large one only the tokens near the cut are listed, and the rest go to the draw
// as they are weighed. Where either are too many, nucleus.cuh finds the cut before any is drawn.
//
// The draw (sampling/draw.cuh) picks the sampled token: it adds noise to each token that is offered
// to it, and remembers the best. A kernel that wants only the cut passes one that does nothing.
#pragma once

#include "kernels/selection/nucleus.cuh"
#include "kernels/selection/settings.cuh"

namespace jaxdecode::selection {

// The tokens that a row keeps: all down to `last`, and then those that the first block holds, each
// thread from `first` to `end`.
struct Kept {
  Key last = ~Key{0};
  // Whether there is a list. If so, the tokens down to `last` have been offered to the draw.
  bool listed = false;
  Weight ahead = 0;  // the mass down to `last`. With no list, zero means unknown
  const Key* keys = nullptr;
  uint32_t first = 0, end = 0;
  uint32_t ranked = 0;  // how many of the row's best `keys` is known to start with, kept or not
  Sum own;              // the mass of the thread's own part of the list
};

namespace detail {

// The k-th best key of `kept`, and if asked the mass down to it.
template <typename T>
JD_RARE Cut CutByCount(SearchStorage& shared, Range kept, uint32_t k, Masses masses, bool weigh) {
  if (const Bracket bracket = FindByCount(shared, Tokens<T>{shared}, kept, k, kListCapacity);
      bracket.inside) {
    const uint32_t count = Gather(shared, Tokens<T>{shared}, bracket.range);
    const MaxKey cut{team::Leads() ? shared.SortedList(count)[k - bracket.ahead - 1] : 0};
    kept.lo = team::Reduce(shared.team, cut).key;
  }
  if (!weigh) return {{kept.lo}, {}};
  Sum mass;
  Tokens<T>{shared}.Visit(kept, [&](Key, float value) { mass.weight += masses(value); });
  return {{kept.lo}, team::Reduce(shared.team, mass)};
}

// A block's: applies top-p and min-p to the sorted `kept.keys`. A `total` of zero means that they
// are all that top-k kept.
JD_INLINE void KeepListed(SearchStorage& shared, Kept& kept, uint32_t count, Weight total,
                          const Settings& settings, const Masses& masses) {
  const uint32_t each = CeilDiv<uint32_t>(count, kThreads);
  kept.first = kept.end = threadIdx.x * each;
  const uint32_t end = min(kept.first + each, count);
  const Key floor = settings.MinPFloor(masses.top());
  Weight mine = 0, listed;
#pragma unroll 1
  for (uint32_t i = kept.first; i < end; ++i) mine += masses(ValueOf(kept.keys[i]));
  const Weight ahead = kept.ahead + team::BlockExclusiveSum(shared.team, mine, &listed);
  const Weight target = settings.Target(total ? total : listed);
#pragma unroll 1
  for (; kept.end < end && ahead + kept.own.weight < target; ++kept.end) {
    if (kept.keys[kept.end] < floor) break;
    kept.own.weight += masses(ValueOf(kept.keys[kept.end]));
  }
}

struct Split {
  Range near;
  uint32_t count;         // of the tokens in `near`, which are listed if they fit
  Weight ahead, through;  // the mass above `near`, and down to its end

  JD_INLINE bool listed() const { return count <= kListCapacity; }
};

// Lists the tokens in `near`, and starts the draw afresh with those above it.
template <typename T, typename Drawer>
JD_INLINE Split SplitAt(SearchStorage& shared, Range near, const Masses& masses, Drawer& draw) {
  const List list = shared.NewList();
  Both<Sum, Sum> sums;
  draw.Restart();
  Tokens<T>{shared}.VisitBatches({near.lo, HighestKey(masses.top())}, [&](const auto& batch) {
    uint32_t ahead = 0, through = 0;
#pragma unroll
    for (int i = 0; i < batch.kSize; ++i) {
      const bool counts = batch.real(i) & (batch.key(i) >= near.lo), above = batch.key(i) > near.hi;
      const Weight mass = masses(counts ? batch.values[i] : -INFINITY);
      sums.first.weight += above ? mass : 0, sums.second.weight += mass;
      ahead |= above << i, through |= counts << i;
    }
    list.Add(batch, through & ~ahead);
    if (__any_sync(kAllLanes, ahead)) draw.Offer(batch.ids, batch.values, ahead);
  });
  const uint32_t count = list.Close(sums);
  return {near, count, sums.first.weight, sums.second.weight};
}

// Splits `range` near where the mass reaches top-p's share of `total`: at a guess, or failing that
// where the rough histogram says. If the split is not listed, only its `near` is known.
template <typename T, typename Drawer>
JD_INLINE Split SplitNucleus(SearchStorage& shared, Range range, Weight total,
                             const Settings& settings, const Masses& masses, Drawer& draw) {
  const float dropped = (1 - settings.top_p) * masses.ToRatio(total);
  Range near = settings.NeedsRowMass() ? GuessByMass(shared, masses, dropped) : Range{};
  bool guessed = near.hi;
  near = {max(near.lo, range.lo), max(near.hi, range.lo - 1)};
  // A second copy of SplitAt would crowd the instruction cache.
#pragma unroll 1
  for (;; guessed = false) {
    if (!guessed) {
      const Rough rough = NarrowRoughly<T>(shared, masses, range, settings.top_p, total);
      if (near = rough.range; rough.crowded) return {near, ~0u};
    }
    const Split split = SplitAt<T>(shared, near, masses, draw);
    const Weight target = settings.Target(total);
    const bool holds = split.ahead < target && (split.through >= target || near.lo == range.lo);
    if (!guessed || (holds && split.listed())) return split;
  }
}

// No token below this key has any mass, or can win a draw with any noise. The second is not so
// where scores are large enough for their rounding to close the gap.
JD_INLINE Key NegligibleBelow(float top, float temperature) {
  constexpr float kNats = 56;  // noise lies between -4.5 and 48.6
  return fabsf(top) < temperature * 0x1p19f ? LowestKey(__fmaf_rd(temperature, -kNats, top)) : 0;
}

// How many tokens are kept of a row in which all tie, as a padding row's do. Zero for any other
// row. Searching among ties is far slower than this one pass.
template <typename T>
JD_RARE uint32_t KeptOfTies(SearchStorage& shared, Settings settings, Masses masses) {
  const Tokens<T> tokens{shared};
  // The first few tokens give most other rows away, such as one with a mask.
  const float first = Reader<T>(shared.row()).Value(min(Lane(), tokens.last_id()));
  if (__any_sync(kAllLanes, first != masses.top())) return 0;
  const Range best{LowestKey(masses.top()), HighestKey(masses.top())};
  if (team::Reduce(shared.team, tokens.Count(best)).weight != tokens.size()) return 0;
  const Weight count = settings.top_k ? min(settings.top_k, tokens.size()) : tokens.size();
  const Weight each = masses(masses.top());
  return min(count, (settings.Target(count * each) - 1) / each + 1);
}

struct NoDraw {
  JD_INLINE void Restart() {}
  template <typename... Tokens>
  JD_INLINE void Offer(const Tokens&...) {}
};

}  // namespace detail

// The scan must have summed the row if the settings need its mass. `draw` has Restart and Offer, as
// Draw does. `may_tie` hints that all tokens are equal. Where the settings keep all, `unfiltered`
// is the sum of the row's total, which is at least 1 and so exact in fixed point. A caller that
// settled that case itself compiles to more spills.
template <typename T, typename Drawer>
JD_INLINE Kept Filter(SearchStorage& shared, const Settings& settings, const Masses& masses,
                      Drawer& draw, bool may_tie = false, const float* unfiltered = nullptr) {
  Range range = AllowedUpTo(masses.top());
  const uint32_t k = settings.top_k;
  Kept kept;
  uint32_t count;
  Weight total = 0;
  // Users mask with values such as -1e9, and top-k would search all those ties for nothing.
  if (k != 0 && (!std::is_same_v<Drawer, detail::NoDraw> || settings.top_p < 1)) {
    range.lo = max(range.lo, detail::NegligibleBelow(masses.top(), settings.temperature));
  }
  if (k != 0 && k <= kMaxListed) {
    const auto remember = [&](const Key* best, uint32_t, uint32_t) { kept.keys = best; };
    count = kept.ranked = ForBest(shared, Tokens<T>{shared}, k, range, remember);
  } else {
    if (unfiltered && settings.KeepsAll()) return {range.lo, false, masses.FromRatio(*unfiltered)};
    if (const uint32_t ties = may_tie ? detail::KeptOfTies<T>(shared, settings, masses) : 0) {
      return {MakeKey(masses.top(), ties - 1), false, ties * masses(masses.top())};
    }
    if (k != 0) {
      const Cut cut = detail::CutByCount<T>(shared, range, k, masses, settings.top_p < 1);
      range.lo = cut.first.key, total = cut.second.weight;
    } else if (settings.top_p < 1) {
      total = RowMass(shared, masses);
    }
    range.lo = max(range.lo, settings.MinPFloor(masses.top()));
    if (settings.top_p >= 1) return {range.lo};
    const detail::Split split =
        detail::SplitNucleus<T>(shared, range, total, settings, masses, draw);
    if (!split.listed()) {
      const Cut cut = CutByMass<T>(shared, masses, split.near, settings.Target(total));
      draw.Restart();
      return {cut.first.key, false, cut.second.weight};
    }
    kept.last = split.near.hi + 1, kept.ahead = split.ahead, count = split.count;
    if (team::Leads()) kept.keys = shared.SortedList(count);
  }
  kept.listed = true;
  if (team::Leads()) detail::KeepListed(shared, kept, count, total, settings, masses);
  return kept;
}

// Filter, for a kernel that wants only the last kept key.
template <typename T>
JD_INLINE Key FindCut(SearchStorage& shared, const Settings& settings, const Masses& masses) {
  detail::NoDraw none;
  const Kept kept = Filter<T>(shared, settings, masses, none);
  // The highest complement is the lowest key.
  const MaxKey complement{~(kept.first < kept.end ? kept.keys[kept.end - 1] : kept.last)};
  return kept.listed ? ~team::Reduce(shared.team, complement).key : kept.last;
}

}  // namespace jaxdecode::selection
