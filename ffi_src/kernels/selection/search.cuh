// Exact selection by count or by mass, with no sort of the row.
//
// A guess, or failing that histograms, narrow down the range of keys that holds the cut until its
// tokens fit in a list. The team's first block then sorts that list. All weights are integers, so
// the result does not depend on the team's size or on the order in which threads run.
#pragma once

#include "kernels/selection/guess.cuh"
#include "kernels/selection/histogram.cuh"
#include "kernels/selection/tokens.cuh"

namespace jaxdecode::selection {

namespace detail {

template <typename Source, typename Weigh, typename Enough>
JD_INLINE Bracket Narrow(SearchStorage& shared, Source source, Weigh weigh, Range range, float span,
                         Weight target, Enough enough) {
#pragma unroll 1
  for (Weight ahead = 0;; span = 0) {
    Bracket bracket = NarrowExactly(shared, source, weigh, range, span, target - ahead);
    range = bracket.range, ahead = bracket.ahead += ahead;
    if (bracket.inside == 0 || range.lo == range.hi || enough(bracket)) return bracket;
  }
}

struct One {
  JD_INLINE Weight operator()(float) const { return 1; }
};

}  // namespace detail

// Brackets the `target`-th best key, with at most `slack` keys inside.
template <typename Source>
JD_INLINE Bracket FindByCount(SearchStorage& shared, Source source, Range range, uint32_t target,
                              uint32_t slack) {
  return detail::Narrow(shared, source, detail::One{}, range, kCountSpan, target,
                        [&](const Bracket& bracket) { return bracket.inside <= slack; });
}

// Brackets the key at which the mass reaches `target`, with few enough inside to Gather.
template <typename Source>
JD_INLINE Bracket FindByMass(SearchStorage& shared, Source source, Range range, Weight target,
                             const Masses& masses) {
  const float span = ValueOf(range.hi) - ValueOf(range.lo);
  return detail::Narrow(shared, source, masses, range, span, target, [&](const Bracket& bracket) {
    // No token inside is lighter than this, give or take a rounding.
    const Weight lightest = masses(ValueOf(bracket.range.lo));
    return lightest > 1 && bracket.inside < (lightest - 1) * kListCapacity;
  });
}

// Lists the keys in `range` for SortedList, and counts them.
template <typename Source>
JD_INLINE uint32_t Gather(SearchStorage& shared, Source source, Range range) {
  const List list = shared.NewList();
  source.Visit(range, [&](Key key, float) { list.Add(key); });
  return list.Close();
}

// Calls emit(keys, count, first_rank) in the first block with the best `k` keys in order, in one
// batch if k <= kMaxListed. `range` must reach the source's best key. Returns how many there were.
// It is quick if `range` holds few more than that.
template <typename Source, typename Emit>
JD_INLINE uint32_t ListBest(SearchStorage& shared, Source source, uint32_t k, Range range,
                            Emit emit) {
  uint32_t done = 0;
  Key lo = range.lo;
#pragma unroll 1
  while (true) {
    const uint32_t count = Gather(shared, source, {lo, range.hi});
    if (count > kListCapacity) {
      const uint32_t wanted = min(k - done, kMaxListed);
      lo = FindByCount(shared, source, range, wanted, kListCapacity - wanted).range.lo;
      continue;
    }
    const uint32_t taken = min(count, k - done);
    if (team::Leads()) emit(shared.SortedList(count), taken, done);
    done += taken;
    if (done == k || lo == range.lo) return done;
    range.hi = lo - 1, lo = range.lo;
  }
}

// ListBest, for a range of any size: the source's bounds narrow it first.
template <typename Source, typename Emit>
JD_INLINE uint32_t ForBest(SearchStorage& shared, Source source, uint32_t k, Range range,
                           Emit emit) {
  if (source.size() > max(k, kDirectSort)) {
    const Key guess =
        k <= kMaxGuess ? GuessByCount(shared, source.bounds(), range, k, MostGuessed(k)) : 0;
    range.lo =
        guess ? guess : FindByCount(shared, source.bounds(), range, k, CountSlack(k)).range.lo;
  }
  return ListBest(shared, source, k, range, emit);
}

}  // namespace jaxdecode::selection
