// Reads one row of logits as float32, with its bias and bitmask.
//
// A warp reads a tile at a time, and each lane gets a group of the tile: runs of `kRun`
// neighbouring tokens, 32 runs apart. Which tokens form a group never depends on the row's address
// or on the launch shape. No load touches a byte outside the row.
#pragma once

#include "kernels/selection/logits.h"
#include "kernels/selection/reductions.cuh"

namespace jaxdecode::selection {

using Group = float[kGroup];

// How far an element of a group lies from the first.
template <int kRun>
JD_INLINE uint32_t Offset(uint32_t element) {
  return element + element / kRun * kRun * (kLanes - 1);
}

template <int kRun>
JD_INLINE uint32_t TokenId(uint32_t tile, uint32_t element, uint32_t lane = Lane()) {
  return tile * kTile + lane * kRun + Offset<kRun>(element);
}

JD_INLINE float Largest(const Group& x) {
  float parts[2] = {x[0], x[1]};
#pragma unroll
  for (int i = 2; i < kGroup; ++i) parts[i % 2] = MaxOrNan(parts[i % 2], x[i]);
  return MaxOrNan(parts[0], parts[1]);
}

namespace detail {

JD_INLINE float Widen(float x) { return x; }
JD_INLINE float Widen(__nv_bfloat16 x) { return __bfloat162float(x); }
JD_INLINE float Widen(__half x) { return __half2float(x); }

// Element `i` of a 32-bit word.
template <typename T>
JD_INLINE float FromWord(uint32_t word, int i) {
  if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(word);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __uint_as_float(i ? word & 0xffff0000u : word << 16);
  } else {
    return __half2float(__ushort_as_half(i ? word >> 16 : word));
  }
}

// The lane's group as stored, in 32-bit words.
template <typename T, int kRun>
struct Packed {
  static constexpr int kPerWord = 4 / sizeof(T), kWords = kRun / kPerWord, kRuns = kGroup / kRun;

  uint32_t words[kRuns][kWords + 1];  // the last is for a run that starts in the middle of a word
  bool odd = false;

  JD_INLINE float operator[](int i) const {
    return FromWord<T>(words[i / kRun][i % kRun / kPerWord], i % kPerWord);
  }

  JD_INLINE float LargestOfPairs() const {
    uint32_t parts[2] = {words[0][0], words[0][1]};
#pragma unroll
    for (int i = 2; i < kRuns * kWords; ++i) {
      parts[i % 2] = MaxOrNan(parts[i % 2], words[i / kWords][i % kWords], T{});
    }
    const uint32_t pair = MaxOrNan(parts[0], parts[1], T{});
    return MaxOrNan(FromWord<T>(pair, 0), FromWord<T>(pair, 1));
  }

  // Whether every run of the tile is aligned, and is either all inside the row or all beyond it.
  JD_INLINE static bool InVectors(const T* row, uint32_t width, uint32_t tile) {
    return reinterpret_cast<uintptr_t>(row) % 16 == 0 &&
           ((tile + 1) * kTile <= width || width % kRun == 0);
  }

  JD_INLINE void LoadVectors(const T* row, uint32_t width, uint32_t first, uint32_t blank) {
    const int32_t left = width - first;
    const auto* vectors = reinterpret_cast<const uint4*>(row + first);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int w = 0; w < kWords; w += 4) {
        uint4 v = {blank, blank, blank, blank};
        if (run * kLanes * kRun < left) v = __ldg(vectors + (run * kLanes * kWords + w) / 4);
        words[run][w] = v.x, words[run][w + 1] = v.y;
        words[run][w + 2] = v.z, words[run][w + 3] = v.w;
      }
    }
  }

  JD_INLINE void LoadWords(const T* row, uint32_t first) {
    odd = kPerWord == 2 && reinterpret_cast<uintptr_t>(row) % 4 != 0;
    const auto* source = reinterpret_cast<const uint32_t*>(row + first - odd);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t* from = source + run * kLanes * kWords;
      // An odd run has only half of its first and last words.
      const auto* halves = reinterpret_cast<const uint16_t*>(from);
      words[run][0] = odd ? __ldg(halves + 1) : __ldg(from);
#pragma unroll
      for (int w = 1; w < kWords; ++w) words[run][w] = __ldg(from + w);
      words[run][kWords] = odd ? __ldg(halves + 2 * kWords) : 0;
    }
  }

  // Comes before any element is read. Until then the loads can stay in flight.
  JD_INLINE void Settle() {
    if (!odd) return;
    odd = false;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        words[run][w] = __byte_perm(words[run][w], words[run][w + 1], w ? 0x5432 : 0x5410);
      }
    }
  }

  // Tokens beyond the row are -inf. Fails on a short last tile that is not in vectors.
  template <bool kInVectors>
  JD_INLINE bool TryLoad(const T* row, uint32_t width, uint32_t tile, uint32_t lane = Lane()) {
    constexpr uint32_t kNoLogits = std::is_same_v<T, float>    ? 0xff800000u
                                   : std::is_same_v<T, __half> ? 0xfc00fc00u
                                                               : 0xff80ff80u;
    const uint32_t first = TokenId<kRun>(tile, 0, lane);
    if (kInVectors || InVectors(row, width, tile))
      return LoadVectors(row, width, first, kNoLogits), true;
    if ((tile + 1) * kTile <= width) return LoadWords(row, first), true;
    return false;
  }
};

// Calls take(element, value) for the lane's group, with `fill` for tokens beyond the row.
template <int kRun, typename T, typename Take>
JD_INLINE void ReadEach(const T* row, uint32_t width, uint32_t tile, float fill, Take take) {
  const uint32_t first = TokenId<kRun>(tile, 0);
  const int32_t left = width - first;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const int step = Offset<kRun>(i);
    take(i, Widen(step < left ? __ldg(row + first + step) : T(fill)));
  }
}

}  // namespace detail

// Where a row lies, and how its tiles are grouped into units.
struct alignas(16) RowView {
  const void* values;
  const void* bias;
  const uint32_t* mask;
  uint32_t width;  // without the vocabulary's padding
  uint32_t mask_words;
  uint32_t tiles, unit_tiles;
  bool bias_is_f32;
  bool plain;  // whether the row is aligned runs with no bias, as most are
};

template <typename T>
JD_INLINE RowView ViewOf(const Logits& logits, uint32_t row, int64_t beam = 0) {
  RowView view{};
  view.values = static_cast<const T*>(logits.values[row]) + beam * logits.width;
  view.width = logits.width;
  if (logits.bias) {
    view.bias_is_f32 = logits.bias_type == FloatType::kF32;
    view.bias = static_cast<const char*>(logits.bias[row]) +
                beam * logits.bias_per_beam * (view.bias_is_f32 ? sizeof(float) : sizeof(T));
  }
  if (logits.bitmask) {
    view.mask = logits.bitmask[row] + beam * logits.bitmask_per_beam;
    view.mask_words = logits.mask_words;
  }
  if (logits.vocab_size) {
    const int32_t size = logits.vocab_size[row][beam * logits.vocab_size_per_beam];
    view.width = max(0, min(logits.width, size));
  }
  view.plain =
      !view.bias && (reinterpret_cast<uintptr_t>(view.values) | view.width * sizeof(T)) % 16 == 0;
  view.tiles = CeilDiv<uint32_t>(view.width, kTile);
  view.unit_tiles = max(1u, CeilDiv<uint32_t>(view.tiles, kMaxUnits));
  return view;
}

template <typename T>
class Reader {
 public:
  static constexpr int kVectorRun = 16 / sizeof(T);

  JD_INLINE explicit Reader(const RowView& view)
      : values_(static_cast<const T*>(view.values)),
        bias_(view.bias),
        mask_(view.mask),
        width_(view.width),
        bias_is_f32_(view.bias_is_f32),
        plain_(view.plain),
        mask_words_(view.mask_words) {}

  JD_INLINE bool plain() const { return plain_; }
  JD_INLINE bool has_bias() const { return bias_ != nullptr; }
  JD_INLINE bool has_mask() const { return mask_ != nullptr; }

  JD_INLINE float Raw(uint32_t id) const { return detail::Widen(__ldg(values_ + id)); }

  template <int kCount>
  JD_INLINE void Biased(const uint32_t (&ids)[kCount], float (&values)[kCount]) const {
    for (int i = 0; i < kCount; ++i) values[i] = Raw(ids[i]);
    WithBias([&](const auto* bias) {
      for (int i = 0; i < kCount; ++i) values[i] += detail::Widen(__ldg(bias + ids[i]));
    });
  }

  JD_INLINE float Biased(uint32_t id) const {
    float value[1];
    return Biased({id}, value), value[0];
  }

  // A tile whose loads are in flight.
  struct Fetched {
    detail::Packed<T, kVectorRun> packed{};
    bool whole = false;
    uint32_t mask_word = 0;
  };

  // `kPlain` promises a plain row, and leaves out the code for any other.
  template <bool kPlain>
  JD_INLINE void Fetch(uint32_t tile, Fetched& fetched) const {
    fetched.whole = fetched.packed.template TryLoad<kPlain>(values_, width_, tile);
    if (has_mask()) fetched.mask_word = MaskWord(tile);
  }

  // Returns the largest.
  template <bool kPlain>
  JD_INLINE float Unpack(uint32_t tile, Fetched& fetched, Group& x) const {
    if (!kPlain && !fetched.whole) return Load<kVectorRun>(tile, x), Largest(x);
    if (!kPlain) fetched.packed.Settle();
#pragma unroll
    for (int i = 0; i < kGroup; ++i) x[i] = fetched.packed[i];
    if constexpr (sizeof(T) == 2) return fetched.packed.LargestOfPairs();
    return Largest(x);
  }

  template <int kRun>
  JD_INLINE void Load(uint32_t tile, Group& x) const {
    detail::ReadEach<kRun>(values_, width_, tile, -INFINITY, [&](int i, float v) { x[i] = v; });
  }

  template <int kRun = kVectorRun>
  JD_INLINE void AddBias(uint32_t tile, Group& x) const {
    WithBias([&](const auto* bias) {
      if constexpr (kRun == kVectorRun) {
        detail::Packed<std::decay_t<decltype(*bias)>, kRun> packed;
        if (packed.InVectors(bias, width_, tile)) {
          packed.LoadVectors(bias, width_, TokenId<kRun>(tile, 0), 0);
#pragma unroll
          for (int i = 0; i < kGroup; ++i) x[i] += packed[i];
          return;
        }
      }
      detail::ReadEach<kRun>(bias, width_, tile, 0.0f, [&](int i, float v) { x[i] += v; });
    });
  }

  // A bit for each token of any one group that is allowed, and whose biased value `misses` does not
  // answer with a set sign bit. Unlike a comparison, that leaves most work to the float unit.
  template <typename Misses>
  JD_INLINE uint32_t Hits(uint32_t tile, uint32_t lane, Misses misses) const {
    const uint32_t first = TokenId<kVectorRun>(tile, 0, lane);
    detail::Packed<T, kVectorRun> packed{};
    const bool whole =
        plain() ? packed.template TryLoad<true>(values_, width_, tile, lane)
                : !has_bias() && packed.template TryLoad<false>(values_, width_, tile, lane);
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
        Biased(ids, x);
        bits += missed([&](int i) { return x[i]; }) << run;
      }
    }
    return allowed & ~bits;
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

  template <typename Use>
  JD_INLINE void WithBias(Use use) const {
    if (!has_bias()) return;
    if (std::is_same_v<T, float> || bias_is_f32_) {
      use(static_cast<const float*>(bias_));
    } else {
      use(static_cast<const T*>(bias_));
    }
  }

  const T* values_;
  const void* bias_;
  const uint32_t* mask_;
  uint32_t width_;
  bool bias_is_f32_, plain_;
  uint32_t mask_words_;
};

}  // namespace jaxdecode::selection
