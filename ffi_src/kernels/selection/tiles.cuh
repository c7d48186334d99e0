// How a row is divided among threads, and the loads that follow from it.
//
// - A tile is 1024 consecutive tokens, which a warp loads at once.
// - A group is one lane's 32 tokens of a tile, and an element is a place in a group, from 0 to 31.
// - A run is the tokens of a group that are neighbours in the row: `kRun` of them, usually 16 bytes
//   in all. The lanes' runs alternate, so that a warp's loads coalesce.
// - A unit is one tile, or several in a row that would otherwise have over kMaxUnits units. What is
//   remembered of a row is remembered by unit, which bounds it at any vocabulary size.
//
// None of these depends on the row's address or on the launch, so neither does a sum over them. No
// load touches a byte outside the row.
#pragma once

#include <type_traits>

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

  // `kInside` promises a tile that ends inside the row.
  template <bool kInside = false>
  JD_INLINE void LoadVectors(const T* row, uint32_t width, uint32_t first, uint32_t blank) {
    const int32_t left = width - first;
    const auto* vectors = reinterpret_cast<const uint4*>(row + first);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int w = 0; w < kWords; w += 4) {
        uint4 v = {blank, blank, blank, blank};
        if (kInside || run * kLanes * kRun < left)
          v = __ldg(vectors + (run * kLanes * kWords + w) / 4);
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

// A place is some tokens of a row. Its Read(array, take) calls take(i, entry) with the i-th token's
// entry in any array that has one for each token. This one is the lane's group, with 0 beyond the
// row.
template <int kRun>
struct AtGroup {
  uint32_t tile, width;

  template <typename T, typename Take>
  JD_INLINE void Read(const T* array, Take take) const {
    if constexpr (kRun > 1) {
      Packed<T, kRun> packed;
      if (packed.InVectors(array, width, tile)) {
        packed.LoadVectors(array, width, TokenId<kRun>(tile, 0), 0);
#pragma unroll
        for (int i = 0; i < kGroup; ++i) take(i, packed[i]);
        return;
      }
    }
    ReadEach<kRun>(array, width, tile, 0.0f, take);
  }
};

// The place of any few tokens inside the row.
template <int kCount>
struct AtIds {
  const uint32_t (&ids)[kCount];

  template <typename T, typename Take>
  JD_INLINE void Read(const T* array, Take take) const {
    for (int i = 0; i < kCount; ++i) take(i, Widen(__ldg(array + ids[i])));
  }
};

}  // namespace jaxdecode::selection
