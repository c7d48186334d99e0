// Exact selection by count or by mass, with no sort of the row.
//
// Histograms narrow down the range of keys that holds the cut until its tokens fit in a list. The
// team's first block then sorts that list. All weights are integers, so the result does not depend
// on the team's size or on the order in which threads run.
//
// A source of keys has size(), last_id(), bounds() and Visit, as Tokens does.
#pragma once

#include "kernels/selection/histogram.cuh"
#include "kernels/selection/row.cuh"
#include "kernels/selection/sort.cuh"

namespace jaxdecode::selection {

namespace detail {

template <typename Source, typename Weigh, typename Enough>
JD_INLINE Bracket Narrow(Source source, Weigh weigh, Range range, float span, Weight target,
                         Enough enough) {
#pragma unroll 1
  for (Weight ahead = 0;; span = 0) {
    Bracket bracket = NarrowOnce(source, weigh, range, span, target - ahead);
    range = bracket.range, ahead = bracket.ahead += ahead;
    if (bracket.inside == 0 || range.lo == range.hi || enough(bracket)) return bracket;
    team::Sync();
  }
}

struct One {
  JD_INLINE Weight operator()(float) const { return 1; }
};

// Brings the blocks' lists together in the first, if they fit. Returns their total length.
inline JD_STEP uint32_t JoinLists() {
  ListStorage& list = GetShared().search.list;
  team::Sync();
  const uint32_t mine = Lane() < team::Size() ? team::Read(&list.count, Lane()) : 0;
  const uint32_t total = __reduce_add_sync(kAllLanes, mine);
  if (team::Leads() && total <= kListCapacity) {
    // Each block's keys are fetched by warps of their own, so that all are in flight together.
    const int sharers = team::Size() == 1 ? kWarps : kWarps / kMaxTeam;
    const int peer = team::Size() == 1 ? 0 : Warp() / (kWarps / kMaxTeam);
    const uint32_t count = __shfl_sync(kAllLanes, mine, peer);
    Key* to = list.gathered + __reduce_add_sync(kAllLanes, Lane() < peer ? mine : 0);
#pragma unroll 2
    for (uint32_t i = threadIdx.x - peer * sharers * kLanes; i < count; i += sharers * kLanes) {
      to[i] = team::Read(&list.found[i], peer);
    }
  }
  team::Sync();
  return total;
}

}  // namespace detail

// Brackets the `target`-th best key, with at most `slack` keys inside.
template <typename Source>
JD_INLINE Bracket FindByCount(Source source, Range range, uint32_t target, uint32_t slack) {
  return detail::Narrow(source, detail::One{}, range, kCountSpan, target,
                        [&](const Bracket& bracket) { return bracket.inside <= slack; });
}

// Brackets the key at which the mass reaches `target`, with few enough inside to Gather.
template <typename Source>
JD_INLINE Bracket FindByMass(Source source, Range range, Weight target, const Masses& masses) {
  const float span = masses.top() - ValueOf(range.lo);
  return detail::Narrow(source, masses, range, span, target, [&](const Bracket& bracket) {
    // No token inside is lighter than this, give or take a rounding.
    const Weight lightest = masses(ValueOf(bracket.range.lo));
    return lightest > 1 && bracket.inside < (lightest - 1) * kListCapacity;
  });
}

// A sink takes tokens one at a time, on any thread.
struct Discard {
  JD_INLINE void operator()(Key, float) const {}
};

template <typename Sink>
struct Gathered {
  uint32_t count;  // may be more than a list holds, and nothing is listed then
  Sink sink;
};

// Lists the keys in `range` for SortGathered, and gives `sink` those above it, up to `top`.
template <typename Source, typename Sink = Discard>
JD_STEP Gathered<Sink> Gather(Source source, Range range, Key top = 0, Sink sink = {}) {
  ListStorage& list = GetShared().search.list;
  if (threadIdx.x == 0) list.count = 0;
  __syncthreads();
  source.Visit({range.lo, max(range.hi, top)}, [&](Key key, float value) {
    if (key > range.hi) return sink(key, value);
    const uint32_t slot = atomicAdd(reinterpret_cast<uint32_t*>(&list.count), 1);
    if (slot < kListCapacity) list.found[slot] = key;
  });
  return {detail::JoinLists(), sink};
}

// Calls emit(keys, count, first_rank) in the first block with the best `k` keys in order, in one
// batch if k <= kMaxBatch. `range` must reach the source's best key. Returns how many there were.
template <typename Source, typename Emit>
JD_INLINE uint32_t ForBest(Source source, uint32_t k, Range range, Emit emit) {
  if (source.size() > max(k, kDirectSort)) {
    range.lo = FindByCount(source.bounds(), range, k, max(k / 4, kDirectSort / 2)).range.lo;
  }
  uint32_t done = 0;
  Key lo = range.lo;
#pragma unroll 1
  while (true) {
    const uint32_t count = Gather(source, {lo, range.hi}).count;
    if (count > kListCapacity) {
      const uint32_t wanted = min(k - done, kMaxBatch);
      lo = FindByCount(source, range, wanted, kListCapacity - wanted).range.lo;
      continue;
    }
    const uint32_t taken = min(count, k - done);
    if (team::Leads()) emit(SortGathered(count), taken, done);
    done += taken;
    if (done == k || lo == range.lo) return done;
    range.hi = lo - 1, lo = range.lo;
  }
}

}  // namespace jaxdecode::selection
