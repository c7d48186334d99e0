// Rank order as one integer.
//
// Tokens rank by value, and equal values by the lower id. A value's order is its bits, changed so
// that they compare as integers in the way that the values do. A token's key is that order followed
// by the complement of its id. So a larger key ranks first, no two tokens of a row share a key, and
// "the best k tokens" is "the keys from some key up". That key is called the cut. A row's top is
// its best value.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "kernels/core/ptx.cuh"

namespace jaxdecode::selection {

using Key = unsigned long long;  // 0 is no token

// NaN is first, and -0.0 equals 0.0.
JD_INLINE uint32_t Order(float value) {
  // On the device, adding zero turns -0.0 into 0.0 and every NaN into 0x7fffffff.
  const int32_t bits = __float_as_int(__fadd_rn(value, 0.0f));
  return bits ^ ((bits >> 31) | 0x80000000u);
}

JD_INLINE float FromOrder(uint32_t order) {
  return __uint_as_float(order ^ (~(static_cast<int32_t>(order) >> 31) | 0x80000000u));
}

JD_INLINE Key Pack(uint32_t order, uint32_t id) { return Key{order} << 32 | ~id; }
JD_INLINE Key MakeKey(float value, uint32_t id) { return Pack(Order(value), id); }
JD_INLINE float ValueOf(Key key) { return FromOrder(key >> 32); }
JD_INLINE uint32_t IdOf(Key key) { return ~static_cast<uint32_t>(key); }

// The bounds of the keys that have this value.
JD_INLINE Key HighestKey(float value) { return MakeKey(value, 0); }
JD_INLINE Key LowestKey(float value) { return MakeKey(value, ~0u); }

// The highest key of any lower value. It steps over -0.0, which is not lower than 0.0.
JD_INLINE Key KeyBelow(float value) { return Pack(Order(value) - (value == 0 ? 2 : 1), 0); }

// Keys from `lo` to `hi`, both included.
struct Range {
  Key lo, hi;

  JD_INLINE bool Holds(Key key) const { return key >= lo && key <= hi; }
};

// Every token that is not banned, in a row whose best value is `top`.
JD_INLINE Range AllowedUpTo(float top) { return {LowestKey(-FLT_MAX), HighestKey(top)}; }

}  // namespace jaxdecode::selection
