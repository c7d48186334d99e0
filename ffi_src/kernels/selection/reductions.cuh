// What threads can merge into one result.
//
// Each type starts as its identity, and has AcrossWarp, which gives every lane the merge of all 32.
// team::Reduce builds on that.
#pragma once

#include "kernels/core/ptx.cuh"
#include "kernels/core/tuning.h"
#include "kernels/selection/key.cuh"

namespace jaxdecode::selection {

constexpr unsigned kAllLanes = ~0u;

// A count of tokens or a mass (see tempering.cuh). Integer sums come out the same in any order.
using Weight = unsigned long long;

// The default for a callback that may be left out.
struct Nothing {
  template <typename... Args>
  JD_INLINE void operator()(const Args&...) const {}
};

// threadIdx.x, hidden from the optimiser. It would otherwise compute every address that depends on
// it once, early, and spill those around the searches, which costs more than computing them again.
JD_INLINE uint32_t Thread() {
  uint32_t thread = threadIdx.x;
  asm volatile("" : "+r"(thread));
  return thread;
}

JD_INLINE int Lane() { return Thread() % kLanes; }
// The shuffle tells the compiler that a branch on this never splits a warp.
JD_INLINE int Warp() { return __shfl_sync(kAllLanes, Thread() / kLanes, 0); }

JD_INLINE int FirstLane(bool holds) { return __ffs(__ballot_sync(kAllLanes, holds)) - 1; }

template <typename T>
JD_INLINE T WarpInclusiveSum(T value) {
#pragma unroll
  for (int offset = 1; offset < kLanes; offset *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, offset);
    if (Lane() >= offset) value += below;
  }
  return value;
}

// A whole warp turns each lane's values into running sums over all of them.
template <typename T, size_t kCount>
JD_INLINE void Accumulate(T (&values)[kCount]) {
  for (int i = 1; i < kCount; ++i) values[i] += values[i - 1];
  const T below = __shfl_up_sync(kAllLanes, WarpInclusiveSum(values[kCount - 1]), 1);
  for (T& value : values) value += Lane() ? below : 0;
}

struct MaxKey {
  Key key = 0;

  JD_INLINE void Merge(MaxKey other) { key = max(key, other.key); }
  JD_INLINE MaxKey AcrossWarp() const {
    const uint32_t mine = key >> 32, high = __reduce_max_sync(kAllLanes, mine);
    const uint32_t low = mine == high ? static_cast<uint32_t>(key) : 0;
    return {Key{high} << 32 | __reduce_max_sync(kAllLanes, low)};
  }
};

struct Sum {
  Weight weight = 0;

  JD_INLINE Sum AcrossWarp() const {
    Weight total = 0;
#pragma unroll
    for (int shift = 0; shift < 64; shift += 24) {  // 32 limbs of 24 bits fit in a word
      const uint32_t limb = (weight >> shift) & 0xffffff;
      total += Weight{__reduce_add_sync(kAllLanes, limb)} << shift;
    }
    return {total};
  }
};

// The lowest and the highest order seen.
struct Extent {
  uint32_t lo = ~0u, hi = 0;

  JD_INLINE void Merge(Extent other) { lo = min(lo, other.lo), hi = max(hi, other.hi); }
  JD_INLINE Extent AcrossWarp() const {
    return {__reduce_min_sync(kAllLanes, lo), __reduce_max_sync(kAllLanes, hi)};
  }
};

// Two reductions for the price of one barrier.
template <typename A, typename B>
struct Both {
  A first;
  B second;

  JD_INLINE Both AcrossWarp() const { return {first.AcrossWarp(), second.AcrossWarp()}; }
};

}  // namespace jaxdecode::selection
