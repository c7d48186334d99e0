// A block's sort of distinct keys in shared memory, best first.
//
// A short list is ranked by comparing every pair. A longer one is first split into buckets by a
// sample of its own keys, the splitters, and pairs are compared only within a bucket. So the cost
// does not depend on how the values are distributed.
#pragma once

#include "kernels/selection/list.cuh"

namespace jaxdecode::selection {

struct SortStorage {
  Key splitters[kDirectSort];
  uint32_t starts[kDirectSort + 1];  // of each bucket in the list
  uint8_t buckets[kListCapacity];    // of each key
};

namespace detail {

// Compares kSortStep keys at each `stride`, from an even `first`. Zeros must follow the list.
JD_INLINE int CountAhead(Key key, const Key* keys, int first, int end, int stride) {
  struct alignas(16) Keys {
    Key keys[kSortStep];
  };
  int negated[2] = {};
#pragma unroll 1
  for (int i = first; i < end; i += stride) {
    const Keys others = *reinterpret_cast<const Keys*>(keys + i);
#pragma unroll
    for (int j = 0; j < kSortStep; ++j)
      negated[j % 2] = SubtractIfLess(negated[j % 2], key, others.keys[j]);
  }
  return -negated[0] - negated[1];
}

JD_INLINE void RankPairs(const Key* keys, int count, Key* sorted) {
  static_assert(kThreads == 2 * kDirectSort);
  const uint32_t thread = Thread();
  const int i = thread / 2, half = thread % 2;
  const Key key = i < count ? keys[i] : 0;
  int rank = CountAhead(key, keys, half * kSortStep, i < count ? count : 0, 2 * kSortStep);
  rank += __shfl_xor_sync(kAllLanes, rank, 1);
  if (i < count && half == 0) sorted[rank] = key;
  __syncthreads();
}

JD_INLINE void SortLong(ListStorage& list, SortStorage& storage, int count) {
  constexpr int kBuckets = kDirectSort, kEach = kListCapacity / kThreads;
  auto& [splitters, starts, buckets] = storage;
  Key *keys = list.gathered, *spare = list.found;

  // One key from each stretch of the list, at an irregular place: the list's order has periods.
  const uint32_t samples = min(kBuckets - 1, count / kKeysPerSplitter), t = Thread();
  if (t < samples) {
    spare[t] = keys[t * count / samples + __umulhi(t * t * 0x9e3779b9u, count / samples)];
  } else {
    spare[t] = 0;
  }
  if (t < kBuckets) splitters[t] = 0;
  if (t <= kBuckets) starts[t] = 0;
  __syncthreads();
  RankPairs(spare, samples, splitters);

  Key own[kEach];
  int bucket[kEach] = {}, slot[kEach] = {};
#pragma unroll
  for (int j = 0; j < kEach; ++j) own[j] = j * kThreads + t < count ? keys[j * kThreads + t] : 0;
#pragma unroll
  for (int step = kBuckets / 2; step; step /= 2) {
#pragma unroll
    for (int j = 0; j < kEach; ++j)
      bucket[j] += splitters[bucket[j] + step - 1] > own[j] ? step : 0;
  }
#pragma unroll
  for (int j = 0; j < kEach; ++j) {
    if (own[j]) slot[j] = atomicAdd(&starts[bucket[j] + 1], 1);
  }
  __syncthreads();
  if (Warp() == 0) {
    constexpr int kPerLane = kBuckets / kLanes;
    uint32_t* sizes = starts + 1 + Lane() * kPerLane;
    uint32_t through[kPerLane];
    for (int i = 0; i < kPerLane; ++i) through[i] = sizes[i];
    Accumulate(through);
    for (int i = 0; i < kPerLane; ++i) sizes[i] = through[i];
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kEach; ++j) {
    if (!own[j]) continue;
    const int to = starts[bucket[j]] + slot[j];
    spare[to] = own[j], buckets[to] = bucket[j];
  }
  if (t < kSortStep) spare[count + t] = 0;
  __syncthreads();

  // A warp ranks 32 neighbours against all their buckets, so its lanes read the same keys.
#pragma unroll 1
  for (int from = Warp() * kLanes; from < count; from += kThreads) {
    const int first = starts[buckets[from]] & ~1,
              end = starts[buckets[min(from + kLanes, count) - 1] + 1];
    const Key key = spare[min(from + Lane(), count - 1)];
    const int rank = first + CountAhead(key, spare, first, end, kSortStep);
    if (from + Lane() < count) keys[rank] = key;
  }
  __syncthreads();
}

}  // namespace detail

// Sorts the gathered keys, and returns where the whole block may read them.
JD_INLINE const Key* SortGathered(ListStorage& list, SortStorage& storage, int count) {
  if (count > kDirectSort) return detail::SortLong(list, storage, count), list.gathered;
  return detail::RankPairs(list.gathered, count, list.found), list.found;
}

}  // namespace jaxdecode::selection
