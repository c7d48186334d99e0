// jax.random.categorical's draw: the argmax of value / temperature plus Gumbel noise, where a
// token's noise comes from threefry2x32 of its flat index.
//
// The noise is -log(-log(1 - tail)) for a uniform `tail`, so it is at most -log(tail). A token
// therefore needs no logarithm unless its tail is small enough to win, and no hash if no tail is.
#pragma once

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

  JD_INLINE float Tail(uint32_t id) const {
    const unsigned long long index = counter + id;
    const uint2 x =
        Threefry(key, {static_cast<uint32_t>(index >> 32), static_cast<uint32_t>(index)});
    if (!fine) return 2 - __uint_as_float((x.x ^ x.y) >> 9 | 0x3f800000u);
    const float tail = (__uint2float_rn(x.x) + (__uint2float_rn(x.y) + 0.5f) * 0x1p-32f) * 0x1p-32f;
    return fminf(tail, 1 - 0x1p-24f);
  }

  JD_INLINE float Gumbel(float tail) const {
    return -logf(fine ? -log1pf(-tail) : -logf(fmaxf(1 - tail, FLT_MIN)));
  }
};

// One thread's share of a draw: a sink for kept tokens.
class Draw {
 public:
  using Result = Both<MaxKey, Sum>;  // the best score with its token, and the mass offered

  JD_INLINE Draw(const Noise& noise, const Masses& masses, float temperature)
      : noise_(noise), masses_(masses), temperature_(temperature) {}

  JD_INLINE void operator()(Key key, float value) {
    const uint32_t id = IdOf(key);
    const float ratio = masses_.Ratio(value), winning_tail = ratio * reach_;
    result_.second.weight += masses_.FromRatio(ratio);
    if (winning_tail < noise_.SmallestTail()) return;
    const float tail = noise_.Tail(id);
    if (tail > winning_tail) return;
    Beat({MakeKey(value / temperature_ + noise_.Gumbel(tail), id)});
  }

  // Takes a score that a kept token is known to have.
  JD_INLINE void Beat(MaxKey score) {
    if (score.key <= result_.first.key) return;
    result_.first = score;
    // The slack covers every rounding. Where scores are too large for that, nothing is skipped.
    const float top = masses_.top() / temperature_, slack = 1e-3f + fabsf(top) * 0x1p-20f;
    reach_ = slack < 1 ? Exp2((top - ValueOf(score.key) + slack) * kLog2E) : INFINITY;
  }

  // No token below this value can win.
  JD_INLINE float Hopeless() const { return masses_.ValueAt(noise_.SmallestTail() / reach_); }

  JD_INLINE const Masses& masses() const { return masses_; }
  JD_INLINE Result result() const { return result_; }

 private:
  Noise noise_;
  Masses masses_;
  float temperature_;
  float reach_ = INFINITY;  // the largest tail with which the row's best token would now win
  Result result_;
};

}  // namespace jaxdecode::selection
