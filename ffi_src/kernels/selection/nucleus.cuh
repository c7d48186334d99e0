// Top-p's cut in a row that has too many tokens near the cut to list, or too many ahead to visit.
//
// The rough histogram has said which values are near the cut. One more stream adds up the exact
// mass ahead of them, and notes which tokens have them. If those all tie, the cut follows by
// counting. Otherwise exact histograms go over the noted tokens alone, until a short list is left.
#pragma once

#include "kernels/selection/search.cuh"

namespace jaxdecode::selection {

// The last kept key, and the mass down to it.
using Cut = Both<MaxKey, Sum>;

namespace detail {

// A block's note of token ids. It borrows the list's room, but for what a short list needs.
class Noted {
 public:
  static constexpr uint32_t kGap = 2 * (kDirectSort + kLanes);  // at the start of each array
  static constexpr uint32_t kHalf = sizeof(ListStorage::found) / sizeof(uint32_t) - kGap;
  static constexpr uint32_t kCapacity = 2 * kHalf;

  JD_INLINE static uint32_t& At(ListStorage& list, uint32_t i) {
    return i < kHalf ? reinterpret_cast<uint32_t*>(list.found)[kGap + i]
                     : reinterpret_cast<uint32_t*>(list.gathered)[kGap + i - kHalf];
  }

  // A warp's: notes each lane's hits in a tile, if there is room. Returns how many there were.
  template <int kRun>
  JD_INLINE static uint32_t Add(ListStorage& list, uint32_t tile, uint32_t hits) {
    const uint32_t own = __popc(hits), through = WarpInclusiveSum(own);
    const uint32_t count = __shfl_sync(kAllLanes, through, kLanes - 1);
    if (count == 0) return 0;
    uint32_t slot = __shfl_sync(kAllLanes, Lane() == 0 ? atomicAdd(&list.count, count) : 0, 0);
    if (slot + count > kCapacity) return count;
#pragma unroll 1
    for (slot += through - own; hits; hits &= hits - 1) {
      At(list, slot++) = TokenId<kRun>(tile, __ffs(hits) - 1);
    }
    return count;
  }
};

// The block's `count` noted tokens, as a source. A block that had no room reads its row again.
template <typename T>
struct NotedTokens {
  SearchStorage& shared;
  uint32_t count;

  template <typename Visitor>
  JD_INLINE void Visit(Range range, Visitor visit) const {
    if (count > Noted::kCapacity) return Tokens<T>{shared}.Visit(range, visit);
    const Reader<T> reader(shared.row());
#pragma unroll 1
    for (uint32_t from = threadIdx.x; from < count; from += kBatch * kThreads) {
      uint32_t ids[kBatch];
      float values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        ids[i] = Noted::At(shared.list, min(from + i * kThreads, count - 1));
      }
      reader.Adjusted(ids, values);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Key key = MakeKey(values[i], ids[i]);
        if (from + i * kThreads < count && range.Holds(key)) visit(key, values[i]);
      }
    }
  }
};

// What a stream learns of the tokens near the cut, and the mass ahead of them.
struct Surveyed {
  Sum ahead;
  Extent extent;
  uint32_t bits = 0;  // that any of their values has set

  JD_INLINE Surveyed AcrossWarp() const {
    return {ahead.AcrossWarp(), extent.AcrossWarp(), __reduce_or_sync(kAllLanes, bits)};
  }
};

// Notes the tokens with a value in `near`, and counts those of each unit in the bins.
template <typename T>
JD_RARE Surveyed Survey(SearchStorage& shared, Masses masses, Range near) {
  static_assert(kMaxUnits <= kBins);
  Stream<T> stream(shared.row());
  __syncthreads();  // the note replaces a list that may still be being sent
  if (threadIdx.x == 0) shared.list.count = 0;
  EmptyBins(shared);

  const float lo = ValueOf(near.lo), hi = ValueOf(near.hi);
  float least = INFINITY, most = -INFINITY;
  uint32_t count = 0;
  Surveyed own;
  const auto add = [&](Stage stage, uint32_t tile, const Group& x, float) {
    if (stage != Stage::kMasked) return;
    uint32_t hits = 0;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const bool ahead = x[i] > hi;
      own.ahead.weight += masses(ahead ? x[i] : -INFINITY);
      if (!ahead & (x[i] >= lo)) {
        hits |= 1u << i, own.bits |= __float_as_uint(x[i]);
        least = fminf(least, x[i]), most = fmaxf(most, x[i]);
      }
    }
    count += Noted::Add<Reader<T>::kVectorRun>(shared.list, tile, hits);
  };
  stream.Run(add, [&](int slot) {
    if (Lane() == 0) shared.bins[Units::Index(slot)] = count;
    count = 0;
  });
  own.extent = {Order(least), Order(most)};
  return team::Reduce(shared.team, own);
}

// A warp's: the id of a unit's `n`-th token, from 1, with the value of `key`. There must be one.
template <typename T>
JD_INLINE uint32_t NthTie(const RowView& view, Key key, uint32_t unit, uint32_t n) {
  constexpr int kRun = Reader<T>::kVectorRun;
  uint32_t tile = unit * view.unit_tiles, hits = 0;
#pragma unroll 1
  for (; tile < view.tiles; ++tile) {
    hits = Reader<T>(view).Hits(tile, Lane(), Outside(key, key));
    const uint32_t count = __reduce_add_sync(kAllLanes, __popc(hits));
    if (n <= count) break;
    n -= count;
  }
  uint32_t place = 0;  // the last in the tile with fewer than n before it
#pragma unroll 1
  for (uint32_t step = kTile / 2; step; step /= 2) {
    const int runs = (place + step) / (kRun * kLanes), rest = (place + step) % (kRun * kLanes);
    const int elements = runs * kRun + max(0, min(rest - Lane() * kRun, kRun));
    const uint32_t before = hits & ((Word{1} << elements) - 1);
    if (__reduce_add_sync(kAllLanes, __popc(before)) < n) place += step;
  }
  return tile * kTile + place;
}

// The cut among surveyed tokens that all have the value of `lo`, which is the lowest cut allowed.
template <typename T>
JD_RARE Cut CutAmongTies(SearchStorage& shared, Masses masses, Key lo, Weight target) {
  const Weight each = masses(ValueOf(lo));
  if (each == 0) return {{lo}, {}};
  const Weight wanted = (target - 1) / each + 1;
  const Crossing unit =
      team::ByFirstWarp(shared.team, [&] { return Cross(shared, wanted, wanted); });
  if (unit.first == kBins) return {{lo}, {unit.ahead * each}};
  const uint32_t id = NthTie<T>(shared.row(), lo, unit.first, wanted - unit.ahead);
  return {{MakeKey(ValueOf(lo), id)}, {wanted * each}};
}

// Numbers the keys that surveyed tokens can have, from 0 for the best. It leaves out the bits that
// no id or value uses, so that one histogram splits a few values of 16 bits and their ties too.
class Places {
 public:
  JD_INLINE Places(const Surveyed& surveyed, uint32_t width) {
    top_ = Signed(FromOrder(surveyed.extent.hi));
    grain_ = __ffs(surveyed.bits | 1u << 23) - 1, id_bits_ = 32 - __clz(width - 1);
  }

  JD_INLINE Word Of(float value, uint32_t id) const {
    return Word{(top_ - Signed(value)) >> grain_} << id_bits_ | id;
  }
  JD_INLINE Word Last(float value) const { return Of(value, (1u << id_bits_) - 1); }

  JD_INLINE Key KeyAt(Word place) const {
    const int32_t number = top_ - (static_cast<uint32_t>(place >> id_bits_) << grain_);
    return MakeKey(__uint_as_float(number < 0 ? 0x80000000u - number : number),
                   place & ((1u << id_bits_) - 1));
  }

 private:
  // In two's complement, which unlike an order keeps the low bits of a negative value clear.
  JD_INLINE static uint32_t Signed(float value) {
    const uint32_t bits = __float_as_uint(value);
    return bits >> 31 ? 0x80000000u - bits : bits;
  }

  uint32_t top_, grain_, id_bits_;
};

// The cut among surveyed tokens of several values, of which none below `lo` counts.
template <typename T>
JD_RARE Cut CutAmongNoted(SearchStorage& shared, Masses masses, Surveyed surveyed, Key lo,
                          Weight target) {
  const NotedTokens<T> tokens{shared, shared.list.count};
  const Places places(surveyed, shared.row().width);
  Word first = 0, last = places.Last(FromOrder(surveyed.extent.lo));
  const auto range = [&] { return Range{max(lo, places.KeyAt(last)), places.KeyAt(first)}; };
  Weight ahead = 0;
#pragma unroll 1
  while (true) {
    const int shift = Bins::ShiftFor(last - first);
    EmptyBins(shared);
    BinAdder adder{shared};
    tokens.Visit(range(), [&](Key key, float value) {
      adder.Add((places.Of(value, IdOf(key)) - first) >> shift, masses(value));
    });
    const Crossing found = adder.Find(target - ahead);
    ahead += found.ahead;
    if (found.first == kBins) return {{lo}, {ahead}};
    first += static_cast<Word>(found.first) << shift;
    last = min(last, first + (Word{1} << shift) - 1);
    // No token inside is lighter than this, give or take a rounding.
    const Weight lightest = masses(ValueOf(range().lo));
    if (last - first < kDirectSort) break;
    if (lightest > 1 && found.inside < (lightest - 1) * kDirectSort) break;
  }

  const uint32_t count = Gather(shared, tokens, range());
  Cut cut;
  if (team::Leads()) {
    const Key* keys = shared.SortedList(count);
    const Key key = threadIdx.x < count ? keys[threadIdx.x] : 0;
    Weight listed, mass = key ? masses(ValueOf(key)) : 0;
    ahead += team::BlockExclusiveSum(shared.team, mass, &listed);
    if (ahead < target && ahead + mass >= target) cut = {{key}, {ahead + mass}};
  }
  return team::Reduce(shared.team, cut);
}

}  // namespace detail

// The key at which the row's mass reaches `target`, or the end of `near` if it does not by then.
// The mass above `near` must fall short, and `near` must start with the highest key of a value.
template <typename T>
JD_INLINE Cut CutByMass(SearchStorage& shared, const Masses& masses, Range near, Weight target) {
  const detail::Surveyed surveyed = detail::Survey<T>(shared, masses, near);
  const auto [least, most] = surveyed.extent;
  if (least > most) return {{near.lo}, surveyed.ahead};
  const Key lo = max(near.lo, Pack(least, ~0u));
  target -= surveyed.ahead.weight;
  Cut cut = least == most ? detail::CutAmongTies<T>(shared, masses, lo, target)
                          : detail::CutAmongNoted<T>(shared, masses, surveyed, lo, target);
  cut.second.weight += surveyed.ahead.weight;
  return cut;
}

}  // namespace jaxdecode::selection
