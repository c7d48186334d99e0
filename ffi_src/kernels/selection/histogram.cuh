// One step of an exact search for the key at which a running weight reaches a target.
#pragma once

#include "kernels/selection/team.cuh"

namespace jaxdecode::selection {

// Splits a range of keys into bins, the best first.
class Bins {
 public:
  // Where it can, into equal spans of value, which spread real logits well. They cover `span` below
  // the top, and the last takes all that is left. A power-of-two grid makes their edges exact.
  // Otherwise, as with a span of zero, into equal numbers of keys: each at most 1/512 of the range.
  JD_INLINE Bins(Range range, float span) : range_(range) {
    shift_ = max(0, 64 - __clzll(range.hi - range.lo) - kBinBits);
    const float scale = __uint_as_float(__float_as_uint(__fdividef(kBins - 2, span)) & 0x7f800000u);
    const float top = floorf(__fmul_rd(ValueOf(range.hi), scale));
    if (scale > 0x1p-60f && scale < 0x1p60f && fabsf(top) < 0x1p22f) scale_ = scale, top_ = top;
  }

  JD_INLINE int IndexOf(Key key, float value) const {
    if (scale_ == 0) return (range_.hi - key) >> shift_;
    return fminf(top_ - floorf(__fmul_rd(value, scale_)), kBins - 1);
  }

  JD_INLINE Range RangeOf(int bin) const {
    if (scale_ == 0) {
      const Key hi = range_.hi - (static_cast<Key>(bin) << shift_);
      return {hi - min(hi - range_.lo, (Key{1} << shift_) - 1), hi};
    }
    const float step = __uint_as_float(0x7f000000u - __float_as_uint(scale_));  // 1 / scale
    const Key lo = bin == kBins - 1 ? 0 : LowestKey((top_ - bin) * step);
    return {max(range_.lo, lo), min(range_.hi, LowestKey((top_ - bin + 1) * step) - 1)};
  }

 private:
  static constexpr int kBinBits = 10;
  static_assert(kBins == 1 << kBinBits);

  Range range_;
  int shift_;
  float scale_ = 0, top_ = 0;
};

// Where a search stands: the running weight reaches the target within `range`.
struct Bracket {
  Range range;
  Weight ahead = 0;   // the weight above the range
  Weight inside = 0;  // zero if the target is out of reach; the range is then as it was given
};

namespace detail {

// Shared memory has no native 64-bit add.
JD_INLINE void AddToBin(int bin, Weight weight) {
  auto* words = reinterpret_cast<uint32_t*>(&GetShared().search.histogram.bins[bin]);
  const uint32_t low = weight;
  uint32_t high = weight >> 32;
  if (low) high += atomicAdd(words, low) > ~low;
  if (high) atomicAdd(words + 1, high);
}

// A warp's: the first of 32 weights, summed over the team, at which `ahead` reaches the target.
JD_INLINE int Cross(const Weight* weights, Weight target, Weight* ahead, Weight* inside) {
  Weight parts[kMaxTeam] = {weights[Lane()]}, mine = 0;
  if (team::Size() > 1) {
#pragma unroll
    for (int rank = 0; rank < kMaxTeam; ++rank) {
      if (rank < team::Size()) parts[rank] = cluster::Read(weights + Lane(), rank);
    }
  }
  for (const Weight part : parts) mine += part;
  const Weight through = *ahead + WarpInclusiveSum(mine);
  const int first = __ffs(__ballot_sync(kAllLanes, through >= target)) - 1;
  *ahead = __shfl_sync(kAllLanes, through - mine, max(first, 0));
  *inside = __shfl_sync(kAllLanes, mine, max(first, 0));
  return first;
}

// Finds the bin in which the team's histograms reach the target, and merges `extent` on the way.
inline JD_STEP Extent FindBin(Weight target, Extent extent) {
  static_assert(kBins == kLanes * kLanes);
  HistogramStorage& histogram = GetShared().search.histogram;
  __syncthreads();
#pragma unroll
  for (int round = 0; round < kBins / kThreads; ++round) {
    const int i = round * kThreads + threadIdx.x;
    const Sum segment = Sum{histogram.bins[i]}.AcrossWarp();
    if (Lane() == 0) histogram.segments[i / kLanes] = segment.weight;
  }
  extent = team::Reduce(extent);

  // Segments first, so that a block reads 64 words of each peer and not 1024.
  if (Warp() == 0) {
    Weight ahead = 0, inside = 0;
    int bin = Cross(histogram.segments, target, &ahead, &inside) * kLanes;
    if (bin >= 0) bin += Cross(histogram.bins + bin, target, &ahead, &inside);
    if (Lane() == 0) histogram.bin = bin, histogram.ahead = ahead, histogram.inside = inside;
  }
  __syncthreads();
  return extent;
}

}  // namespace detail

// Narrows `range` to the bin in which the weight of the source's keys, from the best down, reaches
// `target`. Peers read this block's bins until the team next synchronises.
template <typename Source, typename Weigh>
JD_STEP Bracket NarrowOnce(Source source, Weigh weigh, Range range, float span, Weight target) {
  HistogramStorage& histogram = GetShared().search.histogram;
#pragma unroll
  for (int i = 0; i < kBins; i += kThreads) histogram.bins[i + threadIdx.x] = 0;
  __syncthreads();

  // Neighbours in one bin are added together, or a row of ties would queue on one address.
  const Bins bins(range, span);
  int bin = 0;
  Weight run = 0;
  Extent extent;
  source.Visit(range, [&](Key key, float value) {
    const int next = bins.IndexOf(key, value);
    if (next != bin) detail::AddToBin(bin, run), bin = next, run = 0;
    run += weigh(value);
    extent.Merge({static_cast<uint32_t>(key >> 32), static_cast<uint32_t>(key >> 32)});
  });
  detail::AddToBin(bin, run);

  extent = detail::FindBin(target, extent);
  if (histogram.bin < 0) return {range};
  // Where all values are equal, their extent lets the next step go straight to the ids.
  range = bins.RangeOf(histogram.bin);
  return {{max(range.lo, Pack(extent.lo, source.last_id())), min(range.hi, Pack(extent.hi, 0))},
          histogram.ahead,
          histogram.inside};
}

}  // namespace jaxdecode::selection
