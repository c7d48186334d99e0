// The Gumbel noise of a token, which depends on the row's key and the token's flat index alone.
//
// A token has a tail, which is small if its noise is high: the noise is at most -log(tail).
// - kLow is jax.random.categorical's. The tail is uniform, from 23 bits of threefry2x32 of the flat
//   index, and the noise is -log(-log(1 - tail)).
// - kHigh takes all 64 bits of that hash.
// - kFast lets one hash bound a whole family, which is the 32 tokens of a group of 16-bit logits.
//   The tail is exponential, and the noise is -log(tail). The least of 32 exponentials is one more
//   over 32, it falls on any of them alike, and each of the others exceeds it by a fresh one. So
//   the family's hash picks a leader and its tail, and any other token adds an exponential of its
//   own.
#pragma once

#include "kernels/sampling/sample.h"
#include "kernels/selection/tiles.cuh"

namespace jaxdecode::selection {

// Hashes side by side, since each is one long chain.
template <int kCount>
JD_INLINE void Threefry(uint2 key, uint2 (&xs)[kCount]) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[3] = {key.x, key.y, key.x ^ key.y ^ 0x1bd11bdau};
  for (uint2& x : xs) x = {x.x + keys[0], x.y + keys[1]};
#pragma unroll
  for (int group = 1; group <= 5; ++group) {
#pragma unroll
    for (int round = 0; round < 4; ++round) {
      for (uint2& x : xs) {
        x.x += x.y;
        x.y = __funnelshift_l(x.y, x.y, kRotations[(group - 1) % 2][round]) ^ x.x;
      }
    }
    const uint2 injected{keys[group % 3], keys[(group + 1) % 3] + group};
    for (uint2& x : xs) x = {x.x + injected.x, x.y + injected.y};
  }
}

struct Noise {
  static constexpr int kFamilyRun = 8;

  uint2 key;
  Word counter;
  Mode mode;

  JD_INLINE bool coarse() const { return mode == Mode::kLow; }
  JD_INLINE float SmallestTail() const { return coarse() ? 0x1p-23f : 0x1p-70f; }

  template <int kCount>
  JD_INLINE void Hash(const uint32_t (&ids)[kCount], uint2 (&hashes)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) hashes[i] = Index(ids[i]);
    Threefry(key, hashes);
  }

  // Lowers each of `least` to a fast tail that no token of that id's family is under.
  template <int kCount>
  JD_INLINE void BoundFamilies(const uint32_t (&ids)[kCount], float (&least)[kCount]) const {
    uint2 hashes[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) hashes[i] = FamilyIndex(ids[i]);
    Threefry(key, hashes);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // The margin covers the roundings of a tail.
      least[i] = fminf(least[i], fmaf(hashes[i].x, 0x1.ffcp-33f / kGroup, 0x1p-71f));
    }
  }

  // A uniform tail's first 32 bits, or a little less.
  JD_INLINE uint32_t Leading(uint2 hash) const { return hash.x ^ (~hash.y & (coarse() ? ~0u : 0)); }

  template <int kCount>
  JD_INLINE void Tails(const uint32_t (&ids)[kCount], float (&tails)[kCount]) const {
    uint2 hashes[kCount];
    Hash(ids, hashes);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      tails[i] = 2 - __uint_as_float((hashes[i].x ^ hashes[i].y) >> 9 | 0x3f800000u);
    }
    if (coarse()) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) tails[i] = Uniform(hashes[i]);
    if (mode != Mode::kFast) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) tails[i] = FastTail(ids[i], tails[i]);
  }

  JD_INLINE float Gumbel(float tail) const {
    if (coarse()) tail = -logf(fmaxf(1 - tail, FLT_MIN));
    return -logf(mode == Mode::kHigh ? Exponential(tail) : tail);
  }

 private:
  JD_INLINE uint2 Index(uint32_t id) const {
    const Word index = counter + id;
    return {static_cast<uint32_t>(index >> 32), static_cast<uint32_t>(index)};
  }

  // That of the family's first token, with a top bit that no token's has.
  JD_INLINE uint2 FamilyIndex(uint32_t id) const {
    const uint2 index = Index(id & ~Offset<kFamilyRun>(kGroup - 1));
    return {index.x ^ 0x80000000u, index.y};
  }

  JD_INLINE static float Uniform(uint2 hash) {
    const float low = (__uint2float_rn(hash.y) + 0.5f) * 0x1p-32f;
    return fminf((__uint2float_rn(hash.x) + low) * 0x1p-32f, 1 - 0x1p-24f);
  }

  JD_INLINE static float Exponential(float uniform) { return -log1pf(-uniform); }

  JD_RARE float FastTail(uint32_t id, float uniform) const {
    uint2 family[1] = {FamilyIndex(id)};
    Threefry(key, family);
    const uint32_t leader = family[0].y % kGroup;
    const float least = Exponential(Uniform({family[0].x, family[0].y - leader})) / kGroup;
    const bool leads = (id & Offset<kFamilyRun>(kGroup - 1)) == Offset<kFamilyRun>(leader);
    return leads ? least : __fadd_rn(least, Exponential(uniform));
  }
};

}  // namespace jaxdecode::selection
