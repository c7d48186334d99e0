// A list is up to kListCapacity keys that a team's threads find, gathered in its first block.
//
// Each block collects its own, in any order. The blocks then exchange their counts, which tells
// each where its part belongs, and send their parts there.
#pragma once

#include "kernels/selection/team.cuh"

namespace jaxdecode::selection {

// Each array has room for the zeros that a sort pads it with.
struct alignas(16) ListStorage {
  Key found[kListCapacity + kLanes];     // by this block
  Key gathered[kListCapacity + kLanes];  // from the whole team, in its first block
  uint32_t count;
};

class List {
 public:
  JD_INLINE List(TeamStorage& team, ListStorage& storage) : team_(team), storage_(storage) {
    if (threadIdx.x == 0) storage_.count = 0;
    __syncthreads();
  }

  // Room for kListCapacity keys that no list uses until it is closed.
  JD_INLINE static Key* Spare(ListStorage& storage) {
    return team::Size() == 1 ? storage.found : storage.gathered;
  }

  // A thread's.
  JD_INLINE void Add(Key key) const {
    if (const uint32_t slot = atomicAdd(&storage_.count, 1); slot < kListCapacity)
      Own()[slot] = key;
  }

  // The same for the tokens of a Batch (see tokens.cuh) that `wanted` has a bit for.
  template <typename Batch>
  JD_INLINE void Add(const Batch& batch, uint32_t wanted) const {
    if (!wanted) return;
    uint32_t slot = atomicAdd(&storage_.count, __popc(wanted));
#pragma unroll
    for (int i = 0; i < batch.kSize; ++i) {
      if (wanted >> i & 1 && slot < kListCapacity) Own()[slot++] = batch.key(i);
    }
  }

  // Returns how many keys the team added. If they fit in a list, they are ready for SortGathered.
  JD_INLINE uint32_t Close() const {
    return Deliver(
        team::ByFirstWarp(team_, [&] { return PartOf(team::Exchange(team_, storage_.count)); }));
  }

  // The same, and reduces `value` in the same exchange.
  template <typename T>
  JD_INLINE uint32_t Close(T& value) const {
    const auto all = team::WithMerged(team_, value, [&](T merged) {
      const auto peer = team::Exchange(team_, Both<T, uint32_t>{merged, storage_.count});
      return Both<T, Part>{peer.first.AcrossWarp(), PartOf(peer.second)};
    });
    value = all.first;
    return Deliver(all.second);
  }

 private:
  // The team's count and, if that fits in a list, this block's part.
  struct Part {
    uint32_t count;
    uint16_t own, offset;
  };

  JD_INLINE Key* Own() const { return team::Size() == 1 ? storage_.gathered : storage_.found; }

  // The first warp's, from the count of each lane's block. It also pads the list for its sort.
  JD_INLINE Part PartOf(uint32_t count) const {
    const uint32_t offset = __reduce_add_sync(kAllLanes, Lane() < cluster::Rank() ? count : 0);
    const uint32_t total = __reduce_add_sync(kAllLanes, count);
    if (total <= kListCapacity) storage_.gathered[total + Thread()] = 0;
    return {total, static_cast<uint16_t>(storage_.count), static_cast<uint16_t>(offset)};
  }

  JD_INLINE uint32_t Deliver(Part part) const {
    if (team::Size() > 1 && part.count <= kListCapacity) {
      team::Deliver(team_, Own(), part.own, storage_.gathered + part.offset, part.count);
    }
    return part.count;
  }

  TeamStorage& team_;
  ListStorage& storage_;
};

}  // namespace jaxdecode::selection
