// What a temperature does to a row.
//
// A row's rate is log2(e) / temperature. A token's ratio is its probability over the best token's:
// 2^((value - top) * rate). Its mass is that ratio in fixed point, so that sums of masses are
// exact. A greedy row keeps only its best token, and an invalid one none.
#pragma once

#include "kernels/selection/reductions.cuh"

namespace jaxdecode::selection {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

// Any higher temperature counts as this one, so that a rate never rounds to zero.
constexpr float kMaxTemperature = 1e30f;

JD_INLINE float Capped(float temperature) {
  return temperature > kMaxTemperature ? kMaxTemperature : temperature;  // a NaN stays
}

JD_INLINE float RateOf(float temperature) {
  return kLog2E / fminf(fmaxf(temperature, FLT_MIN), kMaxTemperature);
}

// The top of a row that holds a NaN is NaN.
JD_INLINE bool IsValid(float top, float temperature) { return top > -INFINITY && temperature >= 0; }

JD_INLINE bool IsGreedy(float top, float temperature) {
  return temperature < FLT_MIN || isinf(top) || isinf(top / temperature);
}

// The log2 of a ratio, kept finite: a ratio of zero times its logarithm is then zero, and not NaN.
JD_INLINE float Floored(float log2_ratio) { return fmaxf(log2_ratio, -200.0f); }

// Every log-probability of a token comes from here, so that all kernels agree to the bit.
// `log_mass` is the log of the sum of the kept tokens' ratios.
JD_INLINE float LogprobOf(float value, float top, float temperature, float log_mass) {
  return __fadd_rn((value - top) / temperature - log_mass, 0.0f);  // never -0.0
}

// Turns values into masses. The best token's is 2^40, or less where the row's sum could overflow.
class Masses {
 public:
  JD_INLINE Masses(float top, float rate, uint32_t width) : top_(top), rate_(rate) {
    unit_ = __uint_as_float((127 + min(40, 30 + __clz(width))) << 23);
  }

  JD_INLINE float top() const { return top_; }
  JD_INLINE float rate() const { return rate_; }

  JD_INLINE float Ratio(float value) const { return Exp2((value - top_) * rate_); }
  // A value that no token of this ratio or more lies below.
  JD_INLINE float ValueAt(float ratio) const {
    return __fadd_rd(top_, __log2f(ratio) * __frcp_rn(rate_));
  }

  JD_INLINE Weight FromRatio(float ratio) const { return __float2ull_rn(ratio * unit_); }
  JD_INLINE float ToRatio(Weight mass) const { return __fdividef(__ull2float_rn(mass), unit_); }
  JD_INLINE Weight operator()(float value) const { return FromRatio(Ratio(value)); }

 private:
  float top_, rate_, unit_;
};

}  // namespace jaxdecode::selection
