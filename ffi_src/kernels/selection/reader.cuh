// Reads one row as float32: a group at a time, or a few tokens by id.
//
// A group passes through three stages: raw logits, adjusted values, and those with the banned
// tokens at -inf. A row is plain if it is whole aligned runs with no adjustment, as most are, and
// code that is told so leaves out the other cases. The reader uses no shared memory.
#pragma once

#include "kernels/core/launch.cuh"
#include "kernels/selection/adjustment.cuh"

namespace jaxdecode::selection {

// Where a row lies, and how it is divided.
struct alignas(16) RowView {
  const void* logits;
  const uint32_t* mask;
  uint32_t width;  // without the vocabulary's padding
  uint32_t mask_words;
  uint32_t tiles, unit_tiles;
  Adjustment adjustment;
  bool plain;
};

template <typename T>
JD_INLINE RowView ViewOf(const Logits& logits, uint32_t row, int64_t beam = 0) {
  RowView view{};
  view.logits = static_cast<const T*>(logits.values[row]) + beam * logits.width;
  view.width = logits.width;
  view.adjustment = Adjustment::Of<T>(logits, row, beam);
  if (logits.bitmask) {
    view.mask = logits.bitmask[row] + beam * logits.bitmask_per_beam;
    view.mask_words = logits.mask_words;
  }
  if (logits.vocab_size) {
    const int32_t size = logits.vocab_size[row][beam * logits.vocab_size_per_beam];
    view.width = max(0, min(logits.width, size));
  }
  view.plain = !view.adjustment.active() &&
               (reinterpret_cast<uintptr_t>(view.logits) | view.width * sizeof(T)) % 16 == 0;
  view.tiles = CeilDiv<uint32_t>(view.width, kTile);
  view.unit_tiles = max(1u, CeilDiv<uint32_t>(view.tiles, kMaxUnits));
  return view;
}

// The same row at its raw stage.
JD_INLINE RowView RawView(RowView view) {
  view.adjustment = {}, view.mask = nullptr;
  return view;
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

template <typename T>
class Reader {
 public:
  static constexpr int kVectorRun = 16 / sizeof(T);

  JD_INLINE explicit Reader(const RowView& view)
      : logits_(static_cast<const T*>(view.logits)),
        adjustment_(view.adjustment),
        mask_(view.mask),
        width_(view.width),
        plain_(view.plain),
        mask_words_(view.mask_words) {}

  JD_INLINE bool plain() const { return plain_; }
  JD_INLINE bool adjusts() const { return adjustment_.active(); }
  JD_INLINE bool has_mask() const { return mask_ != nullptr; }

  JD_INLINE float Raw(uint32_t id) const { return Widen(__ldg(logits_ + id)); }

  template <int kCount>
  JD_INLINE void Adjusted(const uint32_t (&ids)[kCount], float (&values)[kCount]) const {
    for (int i = 0; i < kCount; ++i) values[i] = Raw(ids[i]);
    adjustment_.Apply<T>(AtIds<kCount>{ids}, values);
  }

  JD_INLINE float Adjusted(uint32_t id) const {
    float value[1];
    return Adjusted({id}, value), value[0];
  }

  // The value of any id: -inf if it is banned or outside the row.
  JD_INLINE float Value(uint32_t id) const {
    if (id >= width_) return -INFINITY;
    const float value = Adjusted(id);
    return !has_mask() || WordAt(id / 32) >> id % 32 & 1 ? value : -INFINITY;
  }

  // A tile whose loads are in flight.
  struct Fetched {
    Packed<T, kVectorRun> packed{};
    bool whole = false;
    uint32_t mask_word = 0;
  };

  // `kPlain` promises a plain row, and leaves out the code for any other.
  template <bool kPlain>
  JD_INLINE void Fetch(uint32_t tile, Fetched& fetched) const {
    fetched.whole = fetched.packed.template TryLoad<kPlain>(logits_, width_, tile);
    if (has_mask()) fetched.mask_word = MaskWord(tile);
  }

  // Puts the raw logits in `x`, and returns the largest.
  template <bool kPlain>
  JD_INLINE float Unpack(uint32_t tile, Fetched& fetched, Group& x) const {
    if (!kPlain && !fetched.whole) return Load<kVectorRun>(tile, x), Largest(x);
    if (!kPlain) fetched.packed.Settle();
#pragma unroll
    for (int i = 0; i < kGroup; ++i) x[i] = fetched.packed[i];
    if constexpr (sizeof(T) == 2) return fetched.packed.LargestOfPairs();
    return Largest(x);
  }

  // The raw logits of the lane's group, with -inf beyond the row.
  template <int kRun>
  JD_INLINE void Load(uint32_t tile, Group& x) const {
    ReadEach<kRun>(logits_, width_, tile, -INFINITY, [&](int i, float v) { x[i] = v; });
  }

  template <int kRun = kVectorRun>
  JD_INLINE void Adjust(uint32_t tile, Group& x) const {
    adjustment_.Apply<T>(AtGroup<kRun>{tile, width_}, x);
  }

  // The lane's group before its mask: in vectors if `kPlain`, and else in runs of one token.
  template <bool kPlain>
  JD_INLINE void LoadAdjusted(uint32_t tile, Group& x) const {
    if constexpr (kPlain) {
      Packed<T, kVectorRun> packed;
      packed.template TryLoad<true>(logits_, width_, tile);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) x[i] = packed[i];
    } else {
      Load<1>(tile, x), Adjust<1>(tile, x);
    }
  }

  // A group's hits: a bit for each of its tokens that is allowed, and whose value `misses` does not
  // answer with a set sign bit. Unlike a comparison, that leaves most work to the float unit.
  template <typename Misses>
  JD_INLINE uint32_t Hits(uint32_t tile, uint32_t lane, Misses misses) const {
    const uint32_t first = TokenId<kVectorRun>(tile, 0, lane);
    Packed<T, kVectorRun> packed{};
    const bool whole =
        plain() ? packed.template TryLoad<true>(logits_, width_, tile, lane)
                : !adjusts() && packed.template TryLoad<false>(logits_, width_, tile, lane);
    constexpr uint32_t kRunBits = (1u << kVectorRun) - 1;
    uint32_t allowed = ~0u;
    if (has_mask() || (tile + 1) * kTile > width_) {
      allowed = 0;
#pragma unroll
      for (int i = 0; i < kGroup; i += kVectorRun) {
        const uint32_t id = first + Offset<kVectorRun>(i);
        const uint32_t beyond = kVectorRun - min(width_ - min(id, width_), kVectorRun);
        allowed |= (kRunBits >> beyond & (has_mask() ? WordAt(id / 32) >> id % 32 : ~0u)) << i;
      }
    }

    const auto missed = [&](auto value) {
      uint32_t bits = 0;
#pragma unroll
      for (int i = kVectorRun - 1; i >= 0; --i) bits = __funnelshift_l(misses(value(i)), bits, 1);
      return bits;
    };
    uint32_t bits = 0;
    if (whole) {
      packed.Settle();
#pragma unroll
      for (int run = 0; run < kGroup; run += kVectorRun) {
        bits += missed([&](int i) { return packed[run + i]; }) << run;
      }
    } else {
#pragma unroll 1
      for (int run = 0; run < kGroup; run += kVectorRun) {
        uint32_t ids[kVectorRun];
        float x[kVectorRun];
        for (int i = 0; i < kVectorRun; ++i) ids[i] = min(first + run * kLanes + i, width_ - 1);
        Adjusted(ids, x);
        bits += missed([&](int i) { return x[i]; }) << run;
      }
    }
    return allowed & ~bits;
  }

  // A warp's: the lowest id in a tile that has the value of `key`, or ~0.
  JD_INLINE uint32_t FirstWithValueOf(Key key, uint32_t tile) const {
    const uint32_t hits = Hits(tile, Lane(), Outside(key, key));
    const uint32_t first = TokenId<kVectorRun>(tile, __ffs(hits) - 1);
    return __reduce_min_sync(kAllLanes, hits ? first : ~0u);
  }

  // Each lane of a warp loads one word of the tile's bitmask, for Ban to share out.
  JD_INLINE uint32_t MaskWord(uint32_t tile) const { return WordAt(tile * kLanes + Lane()); }

  template <int kRun = kVectorRun>
  JD_INLINE static void Ban(uint32_t mask_word, Group& x) {
    ForBits<kRun>(mask_word, [&](int i, bool allowed) { x[i] = allowed ? x[i] : -INFINITY; });
  }

  // The largest that Ban would leave, in half the instructions.
  JD_INLINE static float LargestAllowed(uint32_t mask_word, const Group& x) {
    float parts[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    ForBits<kVectorRun>(mask_word, [&](int i, bool allowed) {
      if (allowed) parts[i % 4] = MaxOrNan(parts[i % 4], x[i]);
    });
    return MaxOrNan(MaxOrNan(parts[0], parts[1]), MaxOrNan(parts[2], parts[3]));
  }

 private:
  template <int kRun, typename Use>
  JD_INLINE static void ForBits(uint32_t mask_word, Use use) {
#pragma unroll
    for (int i = 0; i < kGroup; i += kRun) {
      const uint32_t id = TokenId<kRun>(0, i);
      const uint32_t bits = __shfl_sync(kAllLanes, mask_word, id / 32) >> id % 32;
#pragma unroll
      for (int j = 0; j < kRun; ++j) use(i + j, bits >> j & 1);
    }
  }

  JD_INLINE uint32_t WordAt(uint32_t index) const {
    return index < mask_words_ ? __ldg(mask_ + index) : 0;
  }

  const T* logits_;
  Adjustment adjustment_;
  const uint32_t* mask_;
  uint32_t width_;
  bool plain_;
  uint32_t mask_words_;
};

}  // namespace jaxdecode::selection
