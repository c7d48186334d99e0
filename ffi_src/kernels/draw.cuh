// jax.random.categorical's draw: the argmax of value / temperature plus Gumbel noise, where a
// token's noise comes from threefry2x32 of its flat index.
//
// The noise is -log(-log(1 - tail)) for a uniform `tail`, so it is at most -log(tail). A token
// therefore needs no logarithm unless its tail is small enough to win, and no hash if no tail is.
#pragma once

#include "kernels/selection/reader.cuh"
#include "kernels/selection/tempering.cuh"

namespace jaxdecode::selection {

JD_INLINE uint2 Threefry(uint2 key, uint2 x) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[3] = {key.x, key.y, key.x ^ key.y ^ 0x1bd11bdau};
  x.x += keys[0], x.y += keys[1];
#pragma unroll
  for (int group = 1; group <= 5; ++group) {
#pragma unroll
    for (int round = 0; round < 4; ++round) {
      x.x += x.y;
      x.y = __funnelshift_l(x.y, x.y, kRotations[(group - 1) % 2][round]) ^ x.x;
    }
    x.x += keys[group % 3], x.y += keys[(group + 1) % 3] + group;
  }
  return x;
}

struct Noise {
  uint2 key;
  unsigned long long counter;
  bool fine;

  JD_INLINE float SmallestTail() const { return fine ? 0x1p-65f : 0x1p-23f; }

  JD_INLINE uint2 Hash(uint32_t id) const {
    const Word index = counter + id;
    return Threefry(key, {static_cast<uint32_t>(index >> 32), static_cast<uint32_t>(index)});
  }

  // The tail's first 32 bits, or a little less.
  JD_INLINE uint32_t Leading(uint2 hash) const { return hash.x ^ (fine ? 0 : ~hash.y); }

  JD_INLINE float Tail(uint2 hash) const {
    if (!fine) return 2 - __uint_as_float((hash.x ^ hash.y) >> 9 | 0x3f800000u);
    const float tail =
        (__uint2float_rn(hash.x) + (__uint2float_rn(hash.y) + 0.5f) * 0x1p-32f) * 0x1p-32f;
    return fminf(tail, 1 - 0x1p-24f);
  }

  JD_INLINE float Gumbel(float tail) const {
    return -logf(fine ? -log1pf(-tail) : -logf(fmaxf(1 - tail, FLT_MIN)));
  }
};

// One thread's share of a draw.
class Draw {
 public:
  JD_INLINE Draw(const Noise& noise, const Masses& masses, float temperature)
      : noise_(noise), masses_(masses), temperature_(temperature) {
    top_score_ = masses.top() / temperature;
    // The slack covers every rounding. Where scores are too large for that, nothing is skipped.
    slack_ = fabsf(top_score_) < 0x1p19f ? 1e-3f + fabsf(top_score_) * 0x1p-20f : INFINITY;
  }

  // The best score so far, with its token.
  JD_INLINE MaxKey best() const { return best_; }

  // From here on, skips tokens that cannot reach `score`.
  JD_INLINE void Demand(float score) {
    reach_ = slack_ < 1 ? fminf(reach_, Exp2((top_score_ - score + slack_) * kLog2E)) : INFINITY;
  }

  // A score that the winner among tokens of this mass reaches in all but one draw of 1600.
  JD_INLINE float LikelyScore(Weight mass) const {
    return top_score_ + __logf(masses_.ToRatio(mass)) - 2;
  }

  // No token below this value can reach what is demanded.
  JD_INLINE float Hopeless() const { return masses_.ValueAt(noise_.SmallestTail() / reach_); }

  JD_INLINE void Offer(uint32_t id, float value) {
    const float tail = noise_.Tail(noise_.Hash(id));
    if (tail > masses_.Ratio(value) * reach_) return;
    const float score = value / temperature_ + noise_.Gumbel(tail);
    best_.Merge({MakeKey(score, id)});
    Demand(score);
  }

  // Of a group's `hits`, those whose noise would be enough for the group's best value. This is
  // where a wide draw spends its time: it loads nothing, and keeps several hashes in flight.
  template <int kRun>
  JD_INLINE uint32_t Sieve(uint32_t tile, uint32_t hits, float top) const {
    const float winning_tail = masses_.Ratio(top) * reach_;
    if (!(winning_tail < 0.5f)) return hits;
    const uint32_t limit = __float2uint_rn(winning_tail * 0x1p32f) + 512;
    const uint32_t first = TokenId<kRun>(tile, 0);
    uint32_t passed = 0;
#pragma unroll 1
    while (hits) {
#pragma unroll
      for (int i = 0; i < kHashesInFlight; ++i) {
        const uint32_t bit = hits & -hits, element = 31 - __clz(bit);
        hits -= bit;
        const uint32_t id = first + element + element / kRun * (kLanes * kRun - kRun);
        if (noise_.Leading(noise_.Hash(id)) <= limit) passed += bit;
      }
    }
    return passed;
  }

 private:
  Noise noise_;
  Masses masses_;
  float temperature_, top_score_, slack_;
  float reach_ = INFINITY;  // the largest tail with which the row's best token would be enough
  MaxKey best_;
};

}  // namespace jaxdecode::selection
