// Exact selection by count, with no sort of the row.
//
// A guess, or failing that histograms, narrow down the range of keys that holds the cut until its
// tokens fit in a list. The team's first block then sorts that list. All weights are integers, so
// the result does not depend on the team's size or on the order in which threads run.
#pragma once

#include "kernels/selection/guess.cuh"
#include "kernels/selection/histogram.cuh"
#include "kernels/selection/tokens.cuh"

namespace jaxdecode::selection {

// Brackets the `target`-th best key, with at most `slack` keys inside.
template <typename Source>
JD_INLINE Bracket FindByCount(SearchStorage& shared, Source source, Range range, uint32_t target,
                              uint32_t slack) {
  float span = kCountSpan;
#pragma unroll 1
  for (Weight ahead = 0;; span = 0) {
    Bracket bracket = NarrowByCount(shared, source, range, span, target - ahead);
    range = bracket.range, ahead = bracket.ahead += ahead;
    if (range.lo == range.hi || bracket.inside <= slack) return bracket;
  }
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
