// Histograms that narrow down where a running weight, from the best key on, reaches a target.
//
// The weight is a count for top-k and a mass for top-p. Each block adds its keys' weights to bins
// that split a range, the team finds the bin in which the running sum crosses the target, and that
// bin is the next range. An exact histogram visits a source and adds 64-bit weights. The rough one
// streams the row and adds 32-bit masses, and answers with a margin.
#pragma once

#include "kernels/selection/search_storage.cuh"

namespace jaxdecode::selection {

// Splits a range of keys into bins, the best first.
class Bins {
 public:
  // Where it can, into equal spans of value, which spread real logits well. They cover `span` below
  // the top, and the last takes all that is left. A power-of-two grid makes their edges exact.
  // Otherwise, as with a span of zero, into equal numbers of keys.
  JD_INLINE Bins(Range range, float span) : range_(range) {
    shift_ = ShiftFor(range.hi - range.lo);
    const float scale = __uint_as_float(__float_as_uint(__fdividef(kBins - 2, span)) & 0x7f800000u);
    const float top = ValueOf(range.hi);
    if (scale > 0x1p-60f && scale < 0x1p60f && fabsf(top * scale) < 0x1p21f) {
      scale_ = scale, top_cell_ = Cell(top);
    }
  }

  // The least shift that leaves every number up to `last` the index of a bin.
  JD_INLINE static int ShiftFor(Word last) { return max(0, 64 - __clzll(last) - kBinBits); }

  JD_INLINE bool by_value() const { return scale_ != 0; }

  JD_INLINE int IndexOf(float value) const {
    return __float_as_int(top_cell_) - __float_as_int(fmaxf(Cell(value), top_cell_ - (kBins - 1)));
  }

  JD_INLINE int IndexOf(Key key, float value) const {
    return by_value() ? IndexOf(value) : (range_.hi - key) >> shift_;
  }

  JD_INLINE Range RangeOf(int first, int last) const {
    if (!by_value()) {
      const Key hi = range_.hi - (static_cast<Key>(first) << shift_);
      return {hi - min(hi - range_.lo, (static_cast<Key>(last - first + 1) << shift_) - 1), hi};
    }
    const float step = __uint_as_float(0x7f000000u - __float_as_uint(scale_));  // 1 / scale
    const float top = top_cell_ - kWholeNumbers;
    const Key lo = last >= kBins - 1 ? 0 : LowestKey((top - last) * step);
    return {max(range_.lo, lo), min(range_.hi, KeyBelow((top - first + 1) * step))};
  }

 private:
  static constexpr float kWholeNumbers = 0x1.8p23f;  // floats around it are one apart

  JD_INLINE float Cell(float value) const { return __fmaf_rd(value, scale_, kWholeNumbers); }

  Range range_;
  int shift_;
  float scale_ = 0, top_cell_ = 0;
};

// Where a search stands: the running weight reaches the target within `range`.
struct Bracket {
  Range range;
  Weight ahead = 0;  // the weight above the range
  // Zero if the target is out of reach. The range is then as given, and its weight counts as ahead.
  Weight inside = 0;
};

namespace detail {

JD_INLINE void EmptyBins(SearchStorage& shared) {
  for (int i = threadIdx.x; i < kBins; i += kThreads) shared.bins[i] = 0;
  __syncthreads();
}

struct Crossing {
  int first, last;       // the bins that reach the two targets, or kBins if none does
  Weight ahead, inside;  // of the first; with no such bin, all the weight is ahead
};

// The first warp's: where the team's histograms reach `low`, and where at the latest `high`.
// Segments come first, so that a block sends 64 words to each peer and not every bin.
JD_INLINE Crossing Cross(SearchStorage& shared, Weight low, Weight high) {
  constexpr int kSegment = kBins / kLanes;
  const Weight* bins = shared.bins;
  Weight own = 0;
#pragma unroll
  for (int i = 0; i < kSegment; ++i) own += bins[Lane() * kSegment + (i + Lane()) % kSegment];
  own = team::SumByLane(shared.team, own);
  Weight through = WarpInclusiveSum(own);
  const int segment = FirstLane(through >= low), last_segment = FirstLane(through >= high);
  if (segment < 0) return {kBins, kBins, __shfl_sync(kAllLanes, through, kLanes - 1)};

  const int start = segment * kSegment;
  const Weight before = __shfl_sync(kAllLanes, through - own, segment);
  own = team::SumByLane(shared.team, start + Lane() < kBins ? bins[start + Lane()] : 0);
  through = before + WarpInclusiveSum(own);
  const int first = FirstLane(through >= low), last = FirstLane(through >= high);
  const int latest = last_segment < 0 ? kBins : last_segment * kSegment + kSegment - 1;
  return {start + first, last < 0 ? latest : start + last,
          __shfl_sync(kAllLanes, through - own, first), __shfl_sync(kAllLanes, own, first)};
}

// A thread's part of an exact histogram. Neighbours in one bin are added together, or a row of ties
// would queue on one address.
struct BinAdder {
  SearchStorage& shared;
  int bin = 0;
  Weight run = 0;

  JD_INLINE void Add(int next, Weight weight) {
    if (next != bin) Flush(), bin = next, run = 0;
    run += weight;
  }

  // The team's: ends the histogram.
  JD_INLINE Crossing Find(Weight target) const {
    Flush();
    return team::ByFirstWarp(shared.team, [&] { return Cross(shared, target, target); });
  }

  // Shared memory has no native 64-bit add.
  JD_INLINE void Flush() const {
    auto* words = reinterpret_cast<uint32_t*>(&shared.bins[bin]);
    const uint32_t low = run;
    uint32_t high = run >> 32;
    if (low) high += atomicAdd(words, low) > ~low;
    if (high) atomicAdd(words + 1, high);
  }
};

}  // namespace detail

// Narrows `range` to the one bin in which the count of the source's keys reaches `target`.
template <typename Source>
JD_RARE Bracket NarrowByCount(SearchStorage& shared, Source source, Range range, float span,
                              Weight target) {
  detail::EmptyBins(shared);
  const Bins bins(range, span);
  detail::BinAdder adder{shared};
  Extent extent;
  source.Visit(range, [&](Key key, float value) {
    adder.Add(bins.IndexOf(key, value), 1);
    extent.Merge({static_cast<uint32_t>(key >> 32), static_cast<uint32_t>(key >> 32)});
  });

  const detail::Crossing found = adder.Find(target);
  if (found.first == kBins) return {range, found.ahead};
  range = bins.RangeOf(found.first, found.first);
  // Where all values are equal, their extent lets the next step go straight to the ids.
  extent = team::Reduce(shared.team, extent);
  return {{max(range.lo, Pack(extent.lo, source.last_id())), min(range.hi, Pack(extent.hi, 0))},
          found.ahead,
          found.inside};
}

struct Rough {
  Range range;
  bool crowded;  // whether it seems to hold more tokens than a list, or to end a dense nucleus
};

// Narrows `range` to a few bins that are sure to hold the key at which the mass reaches `share` of
// `total`, if any does. Masses of 32 bits cost a tenth of exact ones, and the margin covers their
// rounding.
template <typename T>
JD_RARE Rough NarrowRoughly(SearchStorage& shared, Masses masses, Range range, float share,
                            Weight total) {
  const float top = masses.top(), width = shared.row().width, ratio = masses.ToRatio(total);
  // Tokens lighter than the first cannot add up to what is dropped. The second is the same bound
  // without the kept tokens, which are most of a level row. Rounding can spoil it, so it only says
  // where to put the bins.
  const float dropped = (1 - share) * ratio, light = __fdividef(dropped, width);
  const float likely = __fdividef(dropped, fmaxf(width - share * ratio, dropped));
  range.lo = max(range.lo, LowestKey(masses.ValueAt(light * 0.99f)));
  const float span = fminf(top - ValueOf(range.lo),
                           fmaxf(top - masses.ValueAt(likely * 0.9999f), fabsf(top) * 0x1p-11f));
  const Bins bins(range, span);
  if (!bins.by_value()) return {range, false};
  Stream<T> stream(shared.row());
  __syncthreads();  // the copies replace a list that may still be being sent
  for (int i = threadIdx.x; i < kBins * kBinCopies / 4; i += kThreads) shared.copies[i] = {};
  __syncthreads();

  // Lanes add to copies in different banks, because neighbouring tokens often share a value.
  constexpr float kTotal = 0x1p31f;
  const float unit = kTotal / ratio;
  uint32_t* copy = reinterpret_cast<uint32_t*>(shared.copies) + threadIdx.x % kBinCopies;
  const auto add = [&](Stage stage, uint32_t, const Group& x, float) {
    if (stage != Stage::kMasked) return;
#pragma unroll
    for (const float value : x) {
      AddShared(copy, bins.IndexOf(value) * kBinCopies * sizeof *copy,
                __float2uint_rn(masses.Ratio(value) * unit));
    }
  };
  stream.Run(add, [](int) {});
  __syncthreads();
  // The range's lowest bin has also counted tokens below the range, and proves nothing.
  const int lowest = bins.IndexOf(ValueOf(range.lo));
  // Under each bin's mass lies the least share of the row's tokens that could weigh that much.
  constexpr int kShareBits = 24;
  constexpr float kWholeRow = 1 << (kShareBits - 3);
  const float per_token = __fdividef(kWholeRow, shared.row().width);
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
    constexpr int kVectors = kBinCopies / 4;
    uint32_t sum = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 part = shared.copies[bin * kVectors + (i + bin / 2) % kVectors];
      sum += part.x + part.y + part.z + part.w;
    }
    const float heaviest = masses.Ratio(ValueOf(bins.RangeOf(bin, bin).hi)) * unit;
    const float tokens = __fdividef(sum, heaviest + 1);
    const Weight both = Weight{sum} << kShareBits | __float2uint_rn(tokens * per_token);
    shared.bins[bin] = bin <= lowest ? both : 0;
  }

  const Weight target = __float2uint_rn(share * kTotal), margin = shared.row().width + 2048;
  const auto found = team::ByFirstWarp(shared.team, [&] {
    return detail::Cross(shared, (target > margin ? target - margin : 0) << kShareBits,
                         (target + margin) << kShareBits);
  });
  range = bins.RangeOf(min(found.first, lowest), found.last);
  const float near_bins = min(found.last, lowest) - found.first + 1;
  const auto tokens = [](Weight both) { return static_cast<uint32_t>(both) % (1 << kShareBits); };
  return {range, tokens(found.inside) * near_bins > per_token * kListCapacity ||
                     tokens(found.ahead) > kWholeRow * kDenseNucleus};
}

}  // namespace jaxdecode::selection
