// The scan: a team's one pass over its row.
//
// It leaves a summary of each lane's part of each unit, which in most rows is one group: the best
// value, and if asked a Normaliser. Every later step works from the summaries, and reads again only
// the few groups that they point to.
#pragma once

#include "kernels/selection/normaliser.cuh"
#include "kernels/selection/stream.cuh"

namespace jaxdecode::selection {

constexpr int kSummaries = CeilDiv(kMaxUnits, kWarps) * kThreads;  // the most that a block holds

// Valid once the team has synchronised after the scan.
struct ScanStorage {
  RowView view;
  float maxima[kSummaries];
};

// Each summary's Normaliser. It is apart, so that its room can be used again once it has been read.
using SumStorage = float2[kSummaries];

// The index of this thread's summary of a slot.
JD_INLINE int SummaryOf(int slot) { return slot * kThreads + threadIdx.x; }

// The first tile of any summary of the block.
JD_INLINE uint32_t TileOf(const Units& units, uint32_t summary) {
  return team::WarpIndex(summary / kLanes) * units.unit_tiles;
}

// A thread's: calls use(slot, summary, real) with its entries of `summaries`, a few at a time.
// Those past its last are not real.
template <typename Value, typename Use>
JD_INLINE void ForSummaries(const Units& units, const Value (&summaries)[kSummaries], Use use) {
  static_assert(kSummaries % (kSummaryBatch * kThreads) == 0);
#pragma unroll 1
  for (int slot = 0; units.FirstTile(slot) < units.tiles; slot += kSummaryBatch) {
    Value loaded[kSummaryBatch];
#pragma unroll
    for (int i = 0; i < kSummaryBatch; ++i) loaded[i] = summaries[SummaryOf(slot + i)];
#pragma unroll
    for (int i = 0; i < kSummaryBatch; ++i) {
      use(slot + i, loaded[i], units.FirstTile(slot + i) < units.tiles);
    }
  }
}

// Whether a scan sums the row, at what rate, and at which stage: kAdjusted or kMasked.
struct Summing {
  bool on = false;
  float rate = 0;
  Stage stage = Stage::kMasked;

  // The last stage whose groups the scan works out in full.
  JD_INLINE Stage last_read() const { return on || stage != Stage::kMasked ? stage : Stage::kRaw; }
};

// It starts the team and the first loads, so construct it first of all.
template <typename T>
class Scan {
 public:
  // `Storage` has a TeamStorage `team`, a ScanStorage `scan` and a SumStorage `sums`.
  template <typename Storage>
  JD_INLINE Scan(Storage& shared, const RowView& view)
      : stream_(view, shared.scan.view.edits), storage_(shared.scan), sums_(shared.sums) {
    team::Start(shared.team);
    if (threadIdx.x == 0) storage_.view = view;
  }

  // Returns this thread's best value, keyed by the first tile that holds it. The team's next step
  // must be to Reduce. It calls observe(stage, group, largest) at each stage of each group, up to
  // `summing.last_read()`, and finish(slot, sums) before it stores a summary. `Sums` is
  // Normaliser or Moments.
  template <typename Sums = Normaliser, typename Observe = Nothing, typename Finish = Nothing>
  JD_INLINE MaxKey Run(Summing summing = {}, Observe observe = {}, Finish finish = {}) {
    MaxKey best;
    float top = -INFINITY;
    Sums sums;
    const Stage last_read = summing.last_read();
    if (kEdited<T>) __syncthreads();  // for the stored view's edits
    team::Join();
    stream_.Run(
        [&](Stage stage, uint32_t tile, const Group& x, float largest) {
          if (summing.on && stage == summing.stage) sums.Add(x, largest, summing.rate);
          if (stage <= last_read) observe(stage, x, largest);
          if (stage != Stage::kMasked) return;
          top = MaxOrNan(top, largest);
          best.Merge({MakeKey(largest, tile)});
        },
        [&](int slot) {
          finish(slot, sums);
          storage_.maxima[SummaryOf(slot)] = top;
          sums_[SummaryOf(slot)] = {sums.top, sums.sum};
          top = -INFINITY, sums = {};
        },
        last_read);
    return best;
  }

 private:
  Stream<T> stream_;
  ScanStorage& storage_;
  SumStorage& sums_;
};

// The row's mass, from the scan's sums. Each group was summed in a fixed order and the rest is
// integer, so any team gets this result.
template <typename Storage>
JD_INLINE Weight RowMass(Storage& shared, const Masses& masses) {
  Sum total;
  ForSummaries(Units(shared.scan.view), shared.sums, [&](int, float2 sum, bool real) {
    const float ratio = Normaliser{sum.x, sum.y}.Against(masses.top(), masses.rate());
    total.weight += masses.FromRatio(real ? ratio : 0);
  });
  return team::Reduce(shared.team, total).weight;
}

// A warp's: the id of the best token, from the team's merged result of Scan.
template <typename T>
JD_INLINE uint32_t BestId(const RowView& view, MaxKey best) {
  return Reader<T>(view).FirstWithValueOf(best.key, IdOf(best.key));
}

// Sets out[id] = result(id, value) for all `size` ids. Banned and padding tokens have -inf.
template <typename T, typename Result>
JD_INLINE void WriteRow(const RowView& view, float* out, uint32_t size, Result result) {
  const Reader<T> reader(view);
  // Runs of one token make the stores coalesce at any alignment.
#pragma unroll 1
  for (uint32_t tile = team::WarpIndex(); tile * kTile < size; tile += team::Warps()) {
    Group x;
    reader.template LoadAdjusted<false>(tile, x);
    if (reader.has_mask()) reader.template Ban<1>(reader.MaskWord(tile), x);
    const uint32_t first = TokenId<1>(tile, 0);
    const int32_t left = size - first;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const float value = result(first + i * kLanes, x[i]);
      if (i * kLanes < left) (out + first)[i * kLanes] = value;
    }
  }
}

}  // namespace jaxdecode::selection
