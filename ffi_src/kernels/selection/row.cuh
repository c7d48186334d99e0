// A team's row: a single pass over it, and cheap visits to its best tokens afterwards.
//
// The pass leaves each thread the maximum of every group that it read. A visit rereads only the
// groups whose maximum is high enough: for the best 50 of 150000 tokens, about 1% of the row.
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

  template <typename Use>
  JD_INLINE void ForSlots(Use use) const {
#pragma unroll 1
    for (int slot = 0; FirstTile(slot) < tiles; ++slot) use(slot);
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

// The one pass over a row. It starts the team and the first loads, so construct it first of all.
template <typename T>
class Scan {
 public:
  JD_INLINE explicit Scan(const RowView& view) : reader_(view), units_(view) {
    if (units_.first < units_.tiles) reader_.Fetch(units_.first, next_);
    team::Start();
    if (threadIdx.x == 0) GetShared().row.view = view;
  }

  // Calls observe(stage, group, largest, sum) at each stage of each group. What `observe` adds to
  // `sum` counts toward TotalMass. Returns this thread's best value, keyed by the first tile that
  // holds it. The team's next step must be to Reduce.
  template <typename Observe>
  JD_INLINE MaxKey Run(Observe observe) {
    MaxKey best;
    units_.ForSlots([&](int slot) {
      float top = -INFINITY;
      Normaliser sum;
      units_.ForTiles(slot, [&](uint32_t tile, bool last) {
        Group x;
        reader_.Unpack(tile, next_, x);
        const uint32_t mask_word = next_.mask_word;
        const uint32_t following = last ? units_.FirstTile(slot + 1) : tile + 1;
        if (following < units_.tiles) reader_.Fetch(following, next_);

        float largest = Largest(x);
        observe(Stage::kRaw, x, largest, sum);
        if (reader_.has_bias()) reader_.AddBias(tile, x), largest = Largest(x);
        observe(Stage::kBiased, x, largest, sum);
        if (reader_.has_mask()) reader_.Ban(mask_word, x), largest = Largest(x);
        observe(Stage::kMasked, x, largest, sum);
        top = MaxOrNan(top, largest);
        best.Merge({MakeKey(largest, tile)});
      });
      GetShared().row.maxima[units_.Summary(slot)] = top;
      GetShared().sums[units_.Summary(slot)] = {sum.top, sum.sum};
    });
    team::Join();
    return best;
  }

 private:
  Reader<T> reader_;
  detail::Units units_;
  typename Reader<T>::Fetched next_;
};

// Each group was summed in a fixed order and the rest is integer, so any team gets this result.
JD_INLINE Weight TotalMass(const Masses& masses) {
  const detail::Units units(ScannedRow());
  Sum total;
  units.ForSlots([&](int slot) {
    const float2 sum = GetShared().sums[units.Summary(slot)];
    total.weight += masses.FromRatio(Normaliser{sum.x, sum.y}.Against(masses.top(), masses.rate()));
  });
  return team::Reduce(total).weight;
}

// A warp's: the id of the best token, from the team's merged result of Scan.
template <typename T>
JD_INLINE uint32_t BestId(MaxKey best) {
  const Reader<T> reader(ScannedRow());
  const uint32_t tile = IdOf(best.key);
  const float top = ValueOf(best.key);
  const uint32_t allowed = reader.Allowed(tile);
  uint32_t hits = 0;

  reader.ForEach(tile, [&](int i, float value) {
    if (value == top) hits |= 1u << i;
  });
  hits &= allowed;
  const uint32_t first = TokenId<Reader<T>::kVectorRun>(tile, __ffs(hits) - 1);
  return __reduce_min_sync(kAllLanes, hits ? first : ~0u);
}

struct Unchanged {
  JD_INLINE float operator()(float value) const { return value; }
};

// A key for each of the scanned row's summaries. Each has its own token that ranks no lower, or
// else lies beyond the row and has the lowest key there is.
template <typename Score>
struct Summaries {
  Score score;

  JD_INLINE uint32_t last_id() const { return ScannedRow().width - 1; }

  template <typename Visitor>
  JD_INLINE void Visit(Range range, Visitor visit) const {
    const detail::Units units(ScannedRow());
    const uint32_t last = last_id();
    units.ForSlots([&](int slot) {
      const float top = score(GetShared().row.maxima[units.Summary(slot)]);
      const Key key =
          MakeKey(top, min((units.FirstTile(slot) + units.unit_tiles) * kTile - 1, last));
      if (range.Holds(key)) visit(key, top);
    });
  }
};

struct Ignore {
  JD_INLINE void operator()(float, bool) const {}
};

// Clears the highest bit and returns its place, which is 0 if there is none.
JD_INLINE uint32_t TakeBit(uint32_t& bits) {
  const uint32_t place = 31 - __clz(bits | 1);
  bits &= ~(1u << place);
  return place;
}

// Tokens of one group. Those past the last real one repeat the group's first id.
struct Batch {
  int left;
  uint32_t ids[kBatch];
  float values[kBatch];

  JD_INLINE bool real(int i) const { return i < left; }
};

// The scanned row's allowed tokens. `score` must never reverse the order of two values.
template <typename T, typename Score = Unchanged>
struct Tokens {
  static constexpr int kRun = Reader<T>::kVectorRun;

  Score score;

  JD_INLINE uint32_t size() const { return ScannedRow().width; }
  JD_INLINE uint32_t last_id() const { return size() - 1; }
  JD_INLINE Summaries<Score> bounds() const { return {score}; }

  // Calls visit(key, value) for each token in the range, on the thread that scanned it. `watch` is
  // called as by VisitValues.
  template <typename Visitor, typename Watch = Ignore>
  JD_INLINE void Visit(Range range, Visitor visit, Watch watch = {}) const {
    VisitGroups(range, watch, [&](uint32_t tile, uint32_t hits, float) {
      ForBatches(tile, hits, [&](const Batch& batch) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const Key key = MakeKey(batch.values[i], batch.ids[i]);
          if (batch.real(i) && range.Holds(key)) visit(key, batch.values[i]);
        }
      });
    });
  }

  // Calls watch(value, allowed) for every token of the groups that reach `lo`. With no branch for
  // each token, this suits light work on many of them.
  template <typename Watch>
  JD_INLINE void VisitValues(Key lo, Watch watch) const {
    VisitGroups({lo, lo}, watch, [](uint32_t, uint32_t, float) {});
  }

  // Calls visit(tile, hits, top) for each of this thread's groups that reach the range. `hits` has
  // a bit for each token whose value is in the range, whatever its id.
  template <typename Watch, typename Visitor>
  JD_INLINE void VisitGroups(Range range, Watch watch, Visitor visit) const {
    const Reader<T> reader(ScannedRow());
    const detail::Units units(ScannedRow());
    const auto top = [&](int slot) { return score(GetShared().row.maxima[units.Summary(slot)]); };
    uint32_t slots = 0;
    units.ForSlots([&](int slot) {
      slots |= (MakeKey(top(slot), units.FirstTile(slot) * kTile) >= range.lo) << slot;
    });

    // Each lane takes its own next group, so a warp waits for memory as few times as it can.
    const float lo = ValueOf(range.lo), hi = ValueOf(range.hi);
#pragma unroll 1
    for (; slots; slots &= slots - 1) {
      const int slot = __ffs(slots) - 1;
      units.ForTiles(slot, [&](uint32_t tile, bool) {
        uint32_t allowed = reader.Allowed(tile), hits = 0;
        reader.ForEach(tile, [&](int i, float x) {
          watch(score(x), allowed >> i & 1);
          if (!(score(x) < lo) && !(score(x) > hi)) hits |= 1u << i;
        });
        if (!(lo > -INFINITY)) allowed &= reader.Inside(tile);
        visit(tile, hits & allowed, top(slot));
      });
    }
  }

  // Calls visit(batch) with a group's `hits`. A batch's loads, and the work on it, overlap.
  template <typename Visitor>
  JD_INLINE void ForBatches(uint32_t tile, uint32_t hits, Visitor visit) const {
    const Reader<T> reader(ScannedRow());
#pragma unroll 1
    while (hits) {
      Batch batch{__popc(hits)};
#pragma unroll
      for (uint32_t& id : batch.ids) id = TokenId<kRun>(tile, TakeBit(hits));
      reader.Biased(batch.ids, batch.values);
      for (float& value : batch.values) value = score(value);
      visit(batch);
    }
  }
};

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
