// A team's one pass over its row.
//
// The pass leaves each thread a summary of every group that it read: its maximum, and its mass.
// A unit is the tiles that share a summary, which is one tile unless the row is very long.
#pragma once

#include "kernels/selection/team.cuh"
#include "kernels/selection/tempering.cuh"

namespace jaxdecode::selection {

// The row that the team has scanned. Valid once the team has synchronised since.
JD_INLINE const RowView& ScannedRow() { return GetShared().row.view; }

namespace detail {

// A warp's units, of which each lane summarises its own groups. Slot s holds the s-th.
struct Units {
  uint32_t tiles, unit_tiles, first, stride;

  JD_INLINE explicit Units(const RowView& view) : tiles(view.tiles), unit_tiles(view.unit_tiles) {
    first = team::WarpIndex() * unit_tiles, stride = team::Warps() * unit_tiles;
  }

  JD_INLINE uint32_t FirstTile(int slot) const { return first + slot * stride; }
  JD_INLINE static int Summary(int slot) { return slot * kThreads + threadIdx.x; }

  // The first tile of any summary of the block.
  JD_INLINE uint32_t TileOf(uint32_t summary) const {
    return team::WarpIndex(summary / kLanes) * unit_tiles;
  }

  template <typename Use>
  JD_INLINE void ForSlots(Use use) const {
#pragma unroll 1
    for (int slot = 0; FirstTile(slot) < tiles; ++slot) use(slot);
  }

  // Calls use(slot, summary, real) with this thread's entries of `summaries`, a few at a time.
  // Those past its last are not real.
  template <typename Value, typename Use>
  JD_INLINE void ForSummaries(const Value (&summaries)[kSummaries], Use use) const {
    static_assert(kSummaries % (kSummaryBatch * kThreads) == 0);
#pragma unroll 1
    for (int slot = 0; FirstTile(slot) < tiles; slot += kSummaryBatch) {
      Value loaded[kSummaryBatch];
#pragma unroll
      for (int i = 0; i < kSummaryBatch; ++i) loaded[i] = summaries[Summary(slot + i)];
#pragma unroll
      for (int i = 0; i < kSummaryBatch; ++i) use(slot + i, loaded[i], FirstTile(slot + i) < tiles);
    }
  }

  template <typename Use>
  JD_INLINE void ForTiles(int slot, Use use) const {
    uint32_t tile = FirstTile(slot);
    const uint32_t end = min(tile + unit_tiles, tiles);
#pragma unroll 1
    do {
      use(tile, tile + 1 == end);
    } while (++tile < end);
  }
};

}  // namespace detail

// A group's values as the scan changes them.
enum class Stage { kRaw, kBiased, kMasked };

// A warp's tiles in turn, each loaded while the one before is worked on.
template <typename T>
class Stream {
 public:
  JD_INLINE explicit Stream(const RowView& view) : units_(view), reader_(view) {
    if (units_.first >= units_.tiles) return;
    WithPlain(
        [&](auto plain) { reader_.template Fetch<decltype(plain)::value>(units_.first, next_); });
  }

  // Calls observe(stage, tile, group, largest) at each stage of each group, and finish(slot) after
  // each unit. Unless it `bans`, a mask changes only `largest`.
  template <typename Observe, typename Finish>
  JD_INLINE void Run(Observe observe, Finish finish, bool bans = true) {
    WithPlain([&](auto plain) { Run<decltype(plain)::value>(observe, finish, bans); });
  }

 private:
  template <typename Use>
  JD_INLINE void WithPlain(Use use) const {
    if (reader_.plain()) return use(std::true_type{});
    use(std::false_type{});
  }

  template <bool kPlain, typename Observe, typename Finish>
  JD_INLINE void Run(Observe observe, Finish finish, bool bans) {
    units_.ForSlots([&](int slot) {
      units_.ForTiles(slot, [&](uint32_t tile, bool last) {
        Group x;
        float largest = reader_.template Unpack<kPlain>(tile, next_, x);
        const uint32_t mask_word = next_.mask_word;
        const uint32_t following = last ? units_.FirstTile(slot + 1) : tile + 1;
        if (following < units_.tiles) reader_.template Fetch<kPlain>(following, next_);

        observe(Stage::kRaw, tile, x, largest);
        if (!kPlain && reader_.has_bias()) reader_.AddBias(tile, x), largest = Largest(x);
        observe(Stage::kBiased, tile, x, largest);
        if (reader_.has_mask() && bans) reader_.Ban(mask_word, x), largest = Largest(x);
        if (reader_.has_mask() && !bans) largest = reader_.LargestAllowed(mask_word, x);
        observe(Stage::kMasked, tile, x, largest);
      });
      finish(slot);
    });
  }

  detail::Units units_;
  Reader<T> reader_;
  typename Reader<T>::Fetched next_;
};

// The one pass over a row. It starts the team and the first loads, so construct it first of all.
template <typename T>
class Scan {
 public:
  JD_INLINE explicit Scan(const RowView& view) : stream_(view) {
    team::Start();
    if (threadIdx.x == 0) GetShared().row.view = view;
  }

  // Calls observe(stage, group, largest, sum) at each stage of each group. What `observe` adds to
  // `sum` counts toward TotalMass. Returns this thread's best value, keyed by the first tile that
  // holds it. `bans` is as for Stream. The team's next step must be to Reduce.
  template <typename Observe>
  JD_INLINE MaxKey Run(Observe observe, bool bans = true) {
    MaxKey best;
    float top = -INFINITY;
    Normaliser sum;
    stream_.Run(
        [&](Stage stage, uint32_t tile, const Group& x, float largest) {
          observe(stage, x, largest, sum);
          if (stage != Stage::kMasked) return;
          top = MaxOrNan(top, largest);
          best.Merge({MakeKey(largest, tile)});
        },
        [&](int slot) {
          GetShared().row.maxima[detail::Units::Summary(slot)] = top;
          GetShared().sums[detail::Units::Summary(slot)] = {sum.top, sum.sum};
          top = -INFINITY, sum = {};
        },
        bans);
    team::Join();
    return best;
  }

 private:
  Stream<T> stream_;
};

// Each group was summed in a fixed order and the rest is integer, so any team gets this result.
JD_INLINE Weight TotalMass(const Masses& masses) {
  Sum total;
  detail::Units(ScannedRow()).ForSummaries(GetShared().sums, [&](int, float2 sum, bool real) {
    const float ratio = Normaliser{sum.x, sum.y}.Against(masses.top(), masses.rate());
    total.weight += masses.FromRatio(real ? ratio : 0);
  });
  return team::Reduce(total).weight;
}

// For Reader::Hits: sets the sign bit for a value outside those of two keys. A NaN is inside.
class Outside {
 public:
  JD_INLINE Outside(Key lo, Key hi) {
    minus_lo_ = __fadd_rn(0.0f, -ValueOf(lo)), hi_ = ValueOf(hi);
  }

  JD_INLINE uint32_t operator()(float x) const {
    return __float_as_uint(__fadd_rn(x, minus_lo_)) | __float_as_uint(__fadd_rn(hi_, -x));
  }

 private:
  float minus_lo_, hi_;
};

// A warp's: the id of the best token, from the team's merged result of Scan.
template <typename T>
JD_INLINE uint32_t BestId(MaxKey best) {
  const uint32_t tile = IdOf(best.key);
  const uint32_t hits = Reader<T>(ScannedRow()).Hits(tile, Lane(), Outside(best.key, best.key));
  const uint32_t first = TokenId<Reader<T>::kVectorRun>(tile, __ffs(hits) - 1);
  return __reduce_min_sync(kAllLanes, hits ? first : ~0u);
}

// Sets out[id] = result(id, value) for all `size` ids. Banned and padding tokens have -inf.
template <typename T, typename Result>
JD_INLINE void WriteRow(float* out, uint32_t size, Result result) {
  const Reader<T> reader(ScannedRow());
  // Runs of one token make the stores coalesce at any alignment.
#pragma unroll 1
  for (uint32_t tile = team::WarpIndex(); tile * kTile < size; tile += team::Warps()) {
    Group x;
    reader.template Load<1>(tile, x);
    reader.template AddBias<1>(tile, x);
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
