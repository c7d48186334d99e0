// Keys that a team's threads find, brought together in its first block.
#pragma once

#include "kernels/selection/team.cuh"

namespace jaxdecode::selection {

class List {
 public:
  JD_INLINE List() {
    if (threadIdx.x == 0) storage().count = 0;
    __syncthreads();
  }

  // Room for kListCapacity keys that no list uses until it is closed.
  JD_INLINE static Key* Spare() { return team::Size() == 1 ? storage().found : storage().gathered; }

  // A thread's.
  JD_INLINE void Add(Key key) const {
    if (const uint32_t slot = atomicAdd(&storage().count, 1); slot < kListCapacity)
      Own()[slot] = key;
  }

  // The same for the tokens of a batch that `wanted` has a bit for.
  template <typename Batch>
  JD_INLINE void Add(const Batch& batch, uint32_t wanted) const {
    if (!wanted) return;
    uint32_t slot = atomicAdd(&storage().count, __popc(wanted));
#pragma unroll
    for (int i = 0; i < batch.kSize; ++i) {
      if (wanted >> i & 1 && slot < kListCapacity) Own()[slot++] = batch.key(i);
    }
  }

  // Returns how many keys the team added. If they fit in a list, they are ready for SortGathered.
  JD_INLINE uint32_t Close() const {
    return Deliver(team::ByFirstWarp([] { return PlaceOf(team::Exchange(storage().count)); }));
  }

  // The same, and reduces `value` in the same exchange.
  template <typename T>
  JD_INLINE uint32_t Close(T& value) const {
    const auto all = team::WithMerged(value, [](T merged) {
      const auto peer = team::Exchange(Both<T, uint32_t>{merged, storage().count});
      return Both<T, Place>{peer.first.AcrossWarp(), PlaceOf(peer.second)};
    });
    value = all.first;
    return Deliver(all.second);
  }

 private:
  // The team's count and, if that fits in a list, this block's part.
  struct Place {
    uint32_t count;
    uint16_t own, offset;
  };

  JD_INLINE static ListStorage& storage() { return GetShared().search.list; }
  JD_INLINE static Key* Own() { return team::Size() == 1 ? storage().gathered : storage().found; }

  // The first warp's, from the count of each lane's block. It also pads the list for its sort.
  JD_INLINE static Place PlaceOf(uint32_t count) {
    const uint32_t offset = __reduce_add_sync(kAllLanes, Lane() < cluster::Rank() ? count : 0);
    const uint32_t total = __reduce_add_sync(kAllLanes, count);
    if (total <= kListCapacity) storage().gathered[total + Lane()] = 0;
    return {total, static_cast<uint16_t>(storage().count), static_cast<uint16_t>(offset)};
  }

  JD_INLINE static uint32_t Deliver(Place place) {
    if (team::Size() > 1 && place.count <= kListCapacity) {
      team::Deliver(Own(), place.own, storage().gathered + place.offset, place.count);
    }
    return place.count;
  }
};

}  // namespace jaxdecode::selection
