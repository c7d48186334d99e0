// jax.random.categorical's draw: the argmax of value / temperature plus Gumbel noise, where a
// token's noise comes from threefry2x32 of its flat index.
//
// The noise is -log(-log(1 - tail)) for a uniform `tail`, so it is at most -log(tail). A token
// therefore needs no logarithm unless its tail is small enough to win, and no hash if no tail is.
#pragma once

#include "kernels/selection/row.cuh"

namespace jaxdecode::selection {

JD_INLINE uint2 Threefry(uint2 key, uint2 x) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[3] = {key.x, key.y, key.x ^ key.y ^ 0x1bd11bdau};
  // The shifts and XORs fill the integer unit by themselves.
  const auto add = [one = HiddenOne()](uint32_t a, uint32_t b) { return a * one + b; };
  x = {add(x.x, keys[0]), add(x.y, keys[1])};
#pragma unroll
  for (int group = 1; group <= 5; ++group) {
#pragma unroll
    for (int round = 0; round < 4; ++round) {
      x.x = add(x.y, x.x);
      x.y = __funnelshift_l(x.y, x.y, kRotations[(group - 1) % 2][round]) ^ x.x;
    }
    x = {add(x.x, keys[group % 3]), add(x.y, keys[(group + 1) % 3] + group)};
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
  JD_INLINE uint32_t Leading(uint2 hash) const { return hash.x ^ (~hash.y & (fine ? 0 : ~0u)); }

  template <int kCount>
  JD_INLINE void Tails(const uint32_t (&ids)[kCount], float (&tails)[kCount]) const {
    uint2 hashes[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      hashes[i] = Hash(ids[i]);
      tails[i] = 2 - __uint_as_float((hashes[i].x ^ hashes[i].y) >> 9 | 0x3f800000u);
    }
    if (!fine) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float low = (__uint2float_rn(hashes[i].y) + 0.5f) * 0x1p-32f;
      tails[i] = fminf((__uint2float_rn(hashes[i].x) + low) * 0x1p-32f, 1 - 0x1p-24f);
    }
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

  // Takes a kept token's score.
  JD_INLINE void Take(MaxKey scored) { best_.Merge(scored), Demand(ValueOf(scored.key)); }

  // A score that the winner among tokens of this mass reaches in all but one draw of 1600.
  JD_INLINE float LikelyScore(Weight mass) const {
    return top_score_ + __logf(masses_.ToRatio(mass)) - 2;
  }

  // No token below this value can reach what is demanded.
  JD_INLINE float Hopeless() const { return masses_.ValueAt(noise_.SmallestTail() / reach_); }

  JD_INLINE void Offer(uint32_t id, float value) {
    float tail[1];
    noise_.Tails({id}, tail);
    Score(id, value, tail[0]);
  }

  // Of a group's `hits`, those whose noise would be enough for the group's best value. This is
  // where a wide draw spends its time: it loads nothing, and keeps several hashes in flight.
  template <int kRun>
  JD_INLINE uint32_t Sieve(uint32_t tile, uint32_t hits, float top) const {
    const float winning_tail = masses_.Ratio(top) * reach_;
    if (!(winning_tail < 1.0f / kGroup)) return hits;
    const uint32_t limit = __float2uint_rn(winning_tail * 0x1p32f) + 512;
    uint32_t passed = 0;
#pragma unroll 1
    for (uint32_t left = hits; left;) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t element = TakeBit(left);
        const uint2 hash = noise_.Hash(TokenId<kRun>(tile, element));
        if (noise_.Leading(hash) <= limit) passed |= 1u << element;
      }
    }
    return passed & hits;
  }

  // Offers those of a batch that rank no lower than `last`.
  JD_INLINE void Offer(const Batch& batch, Key last) {
    float tails[kBatch];
    noise_.Tails(batch.ids, tails);
    uint32_t contenders = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!(tails[i] > masses_.Ratio(batch.values[i]) * reach_)) contenders |= 1 << i;
    }
#pragma unroll 1
    for (; contenders; contenders &= contenders - 1) {
      const int i = __ffs(contenders) - 1;
      const uint32_t id = Pick(batch.ids, i);
      const float value = Pick(batch.values, i);
      if (batch.real(i) && MakeKey(value, id) >= last) Score(id, value, Pick(tails, i));
    }
  }

 private:
  // A plain index would move the array out of registers.
  template <typename T>
  JD_INLINE static T Pick(const T (&values)[kBatch], int index) {
    T value = values[0];
#pragma unroll
    for (int i = 1; i < kBatch; ++i) value = i == index ? values[i] : value;
    return value;
  }

  JD_INLINE void Score(uint32_t id, float value, float tail) {
    Take({MakeKey(value / temperature_ + noise_.Gumbel(tail), id)});
  }

  Noise noise_;
  Masses masses_;
  float temperature_, top_score_, slack_;
  float reach_ = INFINITY;  // the largest tail with which the row's best token would be enough
  MaxKey best_;
};

}  // namespace jaxdecode::selection
