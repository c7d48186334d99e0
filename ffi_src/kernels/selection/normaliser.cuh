// Sums of ratios that are taken before the row's top is known.
//
// Each is against the best value that it has seen, and is scaled down when a better one comes.
// Every rounding is spelled out, so that the same values in the same order give the same bits in
// any kernel.
#pragma once

#include "kernels/selection/tempering.cuh"
#include "kernels/selection/tiles.cuh"

namespace jaxdecode::selection {

JD_INLINE float WarpSum(float value) {
#pragma unroll
  for (int offset = 1; offset < kLanes; offset *= 2) {
    value = __fadd_rn(value, __shfl_xor_sync(kAllLanes, value, offset));
  }
  return value;
}

// A softmax's normaliser: the sum of 2^((x - top) * rate) over values x whose maximum is `top`.
struct Normaliser {
  float top = -INFINITY;
  float sum = 0;

  JD_INLINE static float Log2Ratio(float value, float top, float rate) {
    return __fmul_rn(value - fmaxf(top, -FLT_MAX), rate);
  }

  // The sum as it would be against a higher maximum.
  JD_INLINE float Against(float higher, float rate) const {
    return __fmul_rn(sum, Exp2(Log2Ratio(top, higher, rate)));
  }

  // Calls also(element, ratio, its log2) on the way.
  template <typename Also = Nothing>
  JD_INLINE void Add(const Group& x, float largest, float rate, Also also = {}) {
    const float higher = MaxOrNan(top, largest);
    float parts[4] = {};
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const float log2_ratio = Log2Ratio(x[i], higher, rate), ratio = Exp2(log2_ratio);
      parts[i % 4] += ratio;
      also(i, ratio, log2_ratio);
    }
    sum = __fadd_rn(Against(higher, rate), (parts[0] + parts[1]) + (parts[2] + parts[3]));
    top = higher;
  }

  // The two steps of MergeAcrossWarp.
  JD_INLINE void AddLower(Normaliser part, float rate) {
    sum = __fadd_rn(sum, part.Against(top, rate));
  }
  JD_INLINE void AddLanes() { sum = WarpSum(sum); }
};

// A normaliser with what an entropy needs too: the sum of each ratio times its log2.
struct Moments : Normaliser {
  float moment = 0;

  JD_INLINE float MomentAgainst(float higher, float rate) const {
    const float shift = Log2Ratio(top, higher, rate);
    return __fmul_rn(fmaf(Floored(shift), sum, moment), Exp2(shift));
  }

  JD_INLINE void Add(const Group& x, float largest, float rate) {
    float parts[2] = {MomentAgainst(MaxOrNan(top, largest), rate), 0};
    Normaliser::Add(x, largest, rate, [&](int i, float ratio, float log2_ratio) {
      parts[i % 2] = fmaf(ratio, Floored(log2_ratio), parts[i % 2]);
    });
    moment = __fadd_rn(parts[0], parts[1]);
  }

  JD_INLINE void AddLower(Moments part, float rate) {
    moment = __fadd_rn(moment, part.MomentAgainst(top, rate));
    Normaliser::AddLower(part, rate);
  }
  JD_INLINE void AddLanes() { moment = WarpSum(moment), Normaliser::AddLanes(); }
};

// A warp's: the merge of all its lanes' `parts`, which are Normalisers or Moments.
template <typename Sums, int kCount>
JD_INLINE Sums MergeAcrossWarp(const Sums (&parts)[kCount], float rate) {
  float top = parts[0].top;
  for (int i = 1; i < kCount; ++i) top = MaxOrNan(top, parts[i].top);
  Sums all;
  all.top = FromOrder(__reduce_max_sync(kAllLanes, Order(top)));
  for (const Sums& part : parts) all.AddLower(part, rate);
  all.AddLanes();
  return all;
}

}  // namespace jaxdecode::selection
