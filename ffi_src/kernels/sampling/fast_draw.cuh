// The draw from a whole row with fast noise, in which one hash bounds a group.
//
// A summary's handicap is the least tail of its families over the ratio of its best value. None of
// its tokens reaches a score unless the handicap is within that score's Draw::Reach. Each thread
// rereads its summary of least handicap, and the team goes on until no other is within reach of the
// best score. That takes a round or two, and a few dozen tokens need a hash of their own.
#pragma once

#include "kernels/sampling/draw.cuh"
#include "kernels/selection/search_storage.cuh"

namespace jaxdecode::selection {
namespace detail {

// A warp's: puts each summary's handicap and least tail in the room of the scan's sums.
template <int kRun, bool kPart>
JD_INLINE void FindHandicaps(SearchStorage& shared, const Noise& noise, const Masses& masses,
                             uint32_t offset) {
  const Units units(shared.row());
#pragma unroll 1
  for (int slot = 0; units.FirstTile(slot) < units.tiles; slot += kSummaryBatch) {
    float least[kSummaryBatch];
    for (float& tail : least) tail = INFINITY;
    // A group with shorter runs than a family's has half of each of two families.
    // A part's groups need not line up with the families, but each family in one holds a corner.
    constexpr uint32_t kFamilies = Noise::kFamilyRun / kRun, kCorners = kPart ? 4 : 1;
#pragma unroll 1
    for (uint32_t probe = 0; probe < units.unit_tiles * kFamilies * kCorners; ++probe) {
      const uint32_t family = probe / kCorners, corner = probe % kCorners;
      const uint32_t element = family % kFamilies * kRun + corner % 2 * (kRun - 1) +
                               corner / 2 * (kGroup - Noise::kFamilyRun);
      uint32_t ids[kSummaryBatch];
      for (int i = 0; i < kSummaryBatch; ++i) {
        ids[i] = TokenId<kRun>(units.FirstTile(slot + i) + family / kFamilies, element) + offset;
      }
      noise.BoundFamilies(ids, least);
    }
#pragma unroll
    for (int i = 0; i < kSummaryBatch; ++i) {
      const int summary = SummaryOf(slot + i);
      shared.sums[summary] = {__fdividef(least[i], masses.Ratio(shared.scan.maxima[summary])),
                              least[i]};
    }
  }
}

// A warp's: each lane's least handicap, negated, keyed by the slot. A NaN marks one that is done.
JD_INLINE MaxKey NextSummary(SearchStorage& shared) {
  MaxKey next;
  ForSummaries(Units(shared.row()), shared.sums, [&](int slot, float2 handicap, bool real) {
    next.Merge({real && !isnan(handicap.x) ? MakeKey(-handicap.x, slot) : 0});
  });
  return next;
}

// A warp's: calls use(id, real) until its lanes' hits are dealt out, one to a lane. A group whose
// least tail is tiny has all 32, and its own lane would hash them one after the other.
template <int kRun, typename Use>
JD_INLINE void DealHits(uint32_t tile, uint32_t hits, Use use) {
  const uint32_t through = WarpInclusiveSum<uint32_t>(__popc(hits));
  const uint32_t count = __shfl_sync(kAllLanes, through, kLanes - 1);
#pragma unroll 1
  for (uint32_t first = 0; first < count; first += kLanes) {
    const uint32_t place = min(first + Lane(), count - 1);
    uint32_t owner = 0, element = 0;
    for (uint32_t step = kLanes / 2; step; step /= 2) {
      if (__shfl_sync(kAllLanes, through, owner + step - 1) <= place) owner += step;
    }
    const uint32_t theirs = __shfl_sync(kAllLanes, hits, owner);
    const uint32_t rest = __shfl_sync(kAllLanes, through, owner) - place;  // from this hit on
    for (uint32_t step = kGroup / 2; step; step /= 2) {
      if (__popc(theirs >> (element + step)) >= rest) element += step;
    }
    use(TokenId<kRun>(__shfl_sync(kAllLanes, tile, owner), element, owner), first + Lane() < count);
  }
}

// A warp's: offers the tokens down to `last` that could win, of each lane's `slot` if it is
// `wanted`.
template <typename T>
JD_INLINE void OfferSummary(SearchStorage& shared, int slot, bool wanted, Range kept,
                            uint32_t offset, Draw& draw) {
  const Reader<T> reader(shared.row());
  const Units units(shared.row());
  const float least = wanted ? shared.sums[SummaryOf(slot)].y : 0;
#pragma unroll 1
  for (uint32_t i = 0; i < units.unit_tiles; ++i) {
    const uint32_t tile = units.FirstTile(slot) + i;
    const Key floor = LowestKey(fmaxf(draw.LowestWinning(least), ValueOf(kept.lo)));
    const uint32_t hits = wanted ? reader.Hits(tile, Lane(), Outside(floor, kept.hi)) : 0;
    DealHits<Reader<T>::kVectorRun>(tile, hits, [&](uint32_t id, bool real) {
      const float value = reader.Adjusted(id);
      draw.Offer<1>({id + offset}, {value}, real && kept.Holds(MakeKey(value, id)));
    });
  }
}

}  // namespace detail

// Draws from the tokens down to `last`, which weigh `mass`. It first demands a likely score, and
// begins again without that if no token reaches it. In a part of a split row, the ids of the noise
// and of the winner begin at `offset`.
template <typename T, bool kPart = false>
JD_RARE Winner DrawFast(SearchStorage& shared, const Noise& noise, Key last, Weight mass,
                        Masses masses, float temperature, uint32_t offset = 0) {
  Draw draw(noise, masses, temperature);
#pragma unroll 1
  for (float demanded = draw.LikelyScore(mass);; demanded = -INFINITY, draw.Restart()) {
    detail::FindHandicaps<Reader<T>::kVectorRun, kPart>(shared, noise, masses, offset);
    float score = demanded;
    MaxKey next = detail::NextSummary(shared);
    const auto within_reach = [&](MaxKey summary) {
      return summary.key && -ValueOf(summary.key) <= draw.Reach(score);
    };
    Both<MaxKey, MaxKey> team;
#pragma unroll 1
    do {
      draw.Demand(score);
      const bool wanted = within_reach(next);
      const int slot = wanted ? IdOf(next.key) : 0;
      detail::OfferSummary<T>(shared, slot, wanted, {last, HighestKey(masses.top())}, offset, draw);
      if (wanted) shared.sums[SummaryOf(slot)].x = NAN;
      next = detail::NextSummary(shared);
      team = team::Reduce(shared.team, Both<MaxKey, MaxKey>{draw.best(), next});
      if (team.first.key) score = fmaxf(score, ValueOf(team.first.key));
    } while (within_reach(team.second));
    if (demanded == -INFINITY || team.first.key >= LowestKey(demanded)) {
      return draw.WinnerOf(team.first);
    }
  }
}

}  // namespace jaxdecode::selection
