// A block's sort of distinct keys in shared memory, best first.
//
// A short list is ranked by comparing every pair. A longer one is first split into buckets by a
// sample of its own keys, so the cost does not depend on how the values are distributed.
#pragma once

#include "kernels/selection/shared.cuh"

namespace jaxdecode::selection {

namespace detail {

JD_INLINE int CountAhead(Key key, const Key* keys, int first, int end, int step) {
  int ahead = 0;
#pragma unroll 4
  for (int i = first; i < end; i += step) ahead += keys[i] > key;
  return ahead;
}

JD_INLINE void RankPairs(const Key* keys, int count, Key* sorted) {
  constexpr int kSharers = kThreads >= 4 * kDirectSort ? 4 : 2;
  static_assert(kThreads >= 2 * kDirectSort);
  const int i = threadIdx.x / kSharers, part = threadIdx.x % kSharers;
  const Key key = i < count ? keys[i] : 0;
  int rank = CountAhead(key, keys, part, i < count ? count : 0, kSharers);
#pragma unroll
  for (int offset = 1; offset < kSharers; offset *= 2) {
    rank += __shfl_xor_sync(kAllLanes, rank, offset);
  }
  if (i < count && part == 0) sorted[rank] = key;
  __syncthreads();
}

JD_INLINE int BucketOf(Key key, int buckets) {
  const Key* splitters = GetShared().search.sort.splitters;
  int bucket = 0;
  for (int step = buckets / 2; step; step /= 2) {
    if (splitters[bucket + step - 1] > key) bucket += step;
  }
  return bucket;
}

inline JD_RARE void SortLong(int count) {
  auto& [splitters, starts] = GetShared().search.sort;
  Key *keys = GetShared().search.list.gathered, *spare = GetShared().search.list.found;
  const int buckets = count > kListCapacity / 4 ? kDirectSort : kDirectSort / 4;
  if (threadIdx.x < buckets - 1) spare[threadIdx.x] = keys[threadIdx.x * count / (buckets - 1)];
  if (threadIdx.x <= kDirectSort) starts[threadIdx.x] = 0;
  __syncthreads();
  RankPairs(spare, buckets - 1, splitters);

  constexpr int kEach = CeilDiv(kListCapacity, kThreads);
  int bucket[kEach], slot[kEach];
#pragma unroll
  for (int j = 0; j < kEach; ++j) {
    const int i = j * kThreads + threadIdx.x;
    if (i >= count) break;
    bucket[j] = BucketOf(keys[i], buckets);
    slot[j] = atomicAdd(&starts[bucket[j] + 1], 1);
  }
  __syncthreads();
  if (Warp() == 0) {
    uint32_t before = 0;
    for (int b = 1 + Lane(); b <= buckets; b += kLanes) {
      const uint32_t through = before + WarpInclusiveSum(starts[b]);
      starts[b] = through;
      before = __shfl_sync(kAllLanes, through, kLanes - 1);
    }
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kEach; ++j) {
    const int i = j * kThreads + threadIdx.x;
    if (i < count) spare[starts[bucket[j]] + slot[j]] = keys[i];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const Key key = spare[i];
    const int b = BucketOf(key, buckets), first = starts[b];
    keys[first + CountAhead(key, spare, first, starts[b + 1], 1)] = key;
  }
  __syncthreads();
}

}  // namespace detail

// Sorts the gathered keys, and returns where the whole block may read them.
JD_INLINE const Key* SortGathered(int count) {
  ListStorage& list = GetShared().search.list;
  if (count > kDirectSort) return detail::SortLong(count), list.gathered;
  return detail::RankPairs(list.gathered, count, list.found), list.found;
}

}  // namespace jaxdecode::selection
