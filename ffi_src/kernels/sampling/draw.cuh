// The draw: the argmax of value / temperature plus the noise of noise.cuh.
//
// A token needs no logarithm unless its tail is small enough to win, and no hash if no tail is.
#pragma once

#include "kernels/sampling/noise.cuh"
#include "kernels/selection/tempering.cuh"

namespace jaxdecode::selection {

// The best score with its token, in the thread that found it. The others' key is zero.
struct Winner {
  Key key;
  float value;
};

// One thread's share of a draw. The lanes of a warp offer together, and tell each other the score
// to beat.
class Draw {
 public:
  JD_INLINE Draw(const Noise& noise, const Masses& masses, float temperature)
      : noise_(noise), masses_(masses), temperature_(temperature) {
    top_score_ = masses.top() / temperature;
    Restart();
  }

  // The best score that this thread has found, with its token.
  JD_INLINE MaxKey best() const { return best_; }
  JD_INLINE Winner WinnerOf(MaxKey team) const {
    return {best_.key == team.key ? team.key : 0, best_value_};
  }

  // The row's best token is always kept, and scores this at least.
  JD_INLINE void Restart() { best_ = {}, reach_ = Reach(top_score_ + kLowestNoise); }

  // From here on, skips tokens that cannot reach `score`.
  JD_INLINE void Demand(float score) { reach_ = fminf(reach_, Reach(score)); }

  // A score that the winner among tokens of this mass nearly always reaches.
  JD_INLINE float LikelyScore(Weight mass) const {
    return top_score_ + __logf(masses_.ToRatio(mass)) - kLikelyShortfall;
  }

  // No token below this value can reach `score`.
  JD_INLINE float Hopeless(float score) const {
    return masses_.ValueAt(noise_.SmallestTail() / Reach(score));
  }

  // Offers the tokens that `wanted` has a bit for.
  template <int kCount>
  JD_INLINE void Offer(const uint32_t (&ids)[kCount], const float (&values)[kCount],
                       uint32_t wanted) {
    float tails[kCount];
    noise_.Tails(ids, tails);
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (tails[i] > WinningTail(values[i])) wanted &= ~(1 << i);
      }
      if (!__any_sync(kAllLanes, wanted)) return;
      const int i = __ffs(wanted) - 1;
      const float value = Pick(values, i);
      const Key key = MakeKey(value / temperature_ + noise_.Gumbel(Pick(tails, i)), Pick(ids, i));
      if (wanted && key > best_.key) best_ = {key}, best_value_ = value;
      wanted &= wanted - 1;
      Demand(FromOrder(__reduce_max_sync(kAllLanes, static_cast<uint32_t>(best_.key >> 32))));
      if (kCount == 1) return;
    }
  }

  // Whether any token of the lane's group has noise enough for the group's best value. Where most
  // tokens need a hash this is the cheapest way: it hashes them all, and loads nothing.
  template <int kRun>
  JD_INLINE bool MayWin(uint32_t tile, float top) const {
    uint32_t least = ~0u;
#pragma unroll 1
    for (int element = 0; element < kGroup; element += kBatch) {
      uint32_t ids[kBatch];
      uint2 hashes[kBatch];
      for (int i = 0; i < kBatch; ++i) ids[i] = TokenId<kRun>(tile, element) + Offset<kRun>(i);
      noise_.Hash(ids, hashes);
      for (const uint2 hash : hashes) least = min(least, noise_.Leading(hash));
    }
    // The margins cover the roundings of a tail.
    return !(least * 0x1.ffcp-33f > WinningTail(top) + 0x1p-22f);
  }

  // The largest tail with which the row's best token would reach `score`. The slack covers every
  // rounding. Where scores are too large for that, nothing is skipped.
  JD_INLINE float Reach(float score) const {
    const float slack = 1e-3f + fabsf(top_score_) * 0x1p-20f;
    return fabsf(top_score_) < 0x1p19f ? Exp2((top_score_ - score + slack) * kLog2E) : INFINITY;
  }

  // The largest with which a token of this value would reach the score to beat.
  JD_INLINE float WinningTail(float value) const { return masses_.Ratio(value) * reach_; }
  // No token below this value reaches that score with `tail` or more.
  JD_INLINE float LowestWinning(float tail) const { return masses_.ValueAt(tail / reach_); }

 private:
  static constexpr float kLowestNoise = -4.5f;  // -log(-log(FLT_MIN)) is -4.47

  // A plain index would move the array out of registers.
  template <typename T, int kCount>
  JD_INLINE static T Pick(const T (&values)[kCount], int index) {
    T value = values[0];
#pragma unroll
    for (int i = 1; i < kCount; ++i) value = i == index ? values[i] : value;
    return value;
  }

  const Noise& noise_;
  Masses masses_;
  float temperature_, top_score_;
  float reach_;  // of the score to beat
  MaxKey best_;
  float best_value_ = 0;
};

}  // namespace jaxdecode::selection
