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
    Bracket bracket = NarrowExactly(source, weigh, range, span, target - ahead);
    range = bracket.range, ahead = bracket.ahead += ahead;
    if (bracket.inside == 0 || range.lo == range.hi || enough(bracket)) return bracket;
  }
}

struct One {
  JD_INLINE Weight operator()(float) const { return 1; }
};

// The team's lists, and this block's place among them.
struct Lists {
  uint32_t count, own, offset;
  Weight ahead;
};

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
  const float span = ValueOf(range.hi) - ValueOf(range.lo);
  return detail::Narrow(source, masses, range, span, target, [&](const Bracket& bracket) {
    // No token inside is lighter than this, give or take a rounding.
    const Weight lightest = masses(ValueOf(bracket.range.lo));
    return lightest > 1 && bracket.inside < (lightest - 1) * kListCapacity;
  });
}

struct Gathered {
  uint32_t count;  // may be more than a list holds, and nothing is listed then
  Weight ahead;
};

// Lists the keys in `range` for SortGathered. Given `masses`, it also adds up the tokens whose
// values lie above the range.
template <typename Source, typename Weigh = std::nullptr_t>
JD_INLINE Gathered Gather(Source source, Range range, Weigh masses = {}) {
  constexpr bool kSums = std::is_same_v<Weigh, Masses>;
  ListStorage& list = GetShared().search.list;
  Key* found = team::Size() == 1 ? list.gathered : list.found;
  if (threadIdx.x == 0) list.count = 0;
  __syncthreads();
  const auto append = [&](Key key, float) {
    if (const uint32_t slot = atomicAdd(&list.count, 1); slot < kListCapacity) found[slot] = key;
  };

  const auto add_up = [&](Sum own) {
    const auto peer = team::Exchange(Gathered{list.count, own.weight});
    const uint32_t count = __reduce_add_sync(kAllLanes, peer.count);
    const uint32_t offset = __reduce_add_sync(kAllLanes, Lane() < cluster::Rank() ? peer.count : 0);
    return detail::Lists{count, list.count, offset,
                         kSums ? Sum{peer.ahead}.AcrossWarp().weight : 0};
  };
  detail::Lists all;
  if constexpr (kSums) {
    Sum ahead;
    source.Visit(range, append, [&](float value, bool allowed) {
      ahead.weight += masses(allowed & (value > ValueOf(range.hi)) ? value : -INFINITY);
    });
    all = team::WithMerged(ahead, add_up);
  } else {
    source.Visit(range, append);
    all = team::ByFirstWarp([&] { return add_up({}); });
  }
  if (team::Size() > 1 && all.count <= kListCapacity) {
    team::Deliver(found, all.own, list.gathered + all.offset, all.count);
  }
  return {all.count, all.ahead};
}

template <typename Source>
JD_RARE uint32_t GatherRarely(Source source, Range range) {
  return Gather(source, range).count;
}

// Calls emit(keys, count, first_rank) in the first block with the best `k` keys in order, in one
// batch if k <= kMaxListed. `range` must reach the source's best key. Returns how many there were.
template <typename Source, typename Emit>
JD_INLINE uint32_t ForBest(Source source, uint32_t k, Range range, Emit emit) {
  if (source.size() > max(k, kDirectSort)) {
    const Key guess =
        k <= kMaxGuess ? GuessByCount(source.bounds(), range, k, 2 * k + 2 * kDirectSort) : 0;
    range.lo = guess ? guess
                     : FindByCount(source.bounds(), range, k, max(k / 4, kDirectSort / 2)).range.lo;
  }
  uint32_t done = 0;
  Key lo = range.lo;
#pragma unroll 1
  while (true) {
    const uint32_t count = Gather(source, {lo, range.hi}).count;
    if (count > kListCapacity) {
      const uint32_t wanted = min(k - done, kMaxListed);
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
