// The blocks that work on one row: a cluster, or a single block where there are no clusters.
// Every thread of the team must make the same calls, except those that say they are a block's.
#pragma once

#include <cstring>

#include "kernels/selection/shared.cuh"

namespace jaxdecode::selection::team {

JD_INLINE uint32_t Index() { return blockIdx.x; }
JD_INLINE int Size() { return cluster::Size(); }
JD_INLINE bool Leads() { return cluster::Rank() == 0; }
JD_INLINE int Warps() { return Size() * kWarps; }
// Neighbouring warps lie in different blocks, which spreads a row's crowded low ids.
JD_INLINE int WarpIndex() { return Warp() * Size() + cluster::Rank(); }

// Announces this block to its peers. Join must follow, and work between the two is free.
JD_INLINE void Start() {
  if (Size() == 1) return;
  if (threadIdx.x == 0) {
    TeamStorage& storage = GetShared().team;
    storage.exchanges = 0;
    for (auto& box : storage.mailboxes) cluster::Open(&box);
  }
  cluster::Arrive();
}

JD_INLINE void Join() {
  if (Size() > 1) cluster::Wait();
}

// What `local` holds in another block.
JD_INLINE Weight Read(const Weight* local, int rank) {
  return Size() == 1 ? *local : cluster::Read(local, rank);
}

namespace detail {

template <typename T>
JD_INLINE uint4 Encode(T value) {
  static_assert(sizeof(T) <= sizeof(uint4));
  uint4 slot = {};
  memcpy(&slot, &value, sizeof(T));
  return slot;
}

template <typename T>
JD_INLINE T Decode(uint4 slot) {
  T value;
  memcpy(static_cast<void*>(&value), &slot, sizeof(T));
  return value;
}

template <typename T>
JD_INLINE T MergeSlots(const uint4* slots, int count) {
  return (Lane() < count ? Decode<T>(slots[Lane()]) : T{}).AcrossWarp();
}

// A warp's: sends a message to every block, and returns those of all.
JD_INLINE const uint4* Exchange(uint4 message) {
  TeamStorage& storage = GetShared().team;
  const uint32_t exchanges = storage.exchanges, turn = exchanges % 2;
  cluster::Mailbox* box = &storage.mailboxes[turn];
  __syncwarp();
  if (Lane() == 0) storage.exchanges = exchanges + 1, cluster::Expect(box, Size() * sizeof(uint4));
  if (Lane() < Size()) {
    cluster::Send(message, &storage.from_blocks[turn][cluster::Rank()], box, Lane());
  }
  cluster::Receive(box, exchanges / 2 % 2);
  return storage.from_blocks[turn];
}

}  // namespace detail

JD_INLINE void Sync() {
  __syncthreads();
  if (Size() == 1) return;
  if (Warp() == 0) detail::Exchange({});
  __syncthreads();
}

enum class Scope { kTeam, kBlock };

// Merges every thread's value, and is a barrier too.
template <typename T>
JD_STEP T Reduce(T value, Scope scope = Scope::kTeam) {
  TeamStorage& storage = GetShared().team;
  value = value.AcrossWarp();
  if (Lane() == 0) storage.from_warps[threadIdx.x / kLanes] = detail::Encode(value);
  __syncthreads();
  if (Warp() == 0) {
    value = detail::MergeSlots<T>(storage.from_warps, kWarps);
    if (Size() > 1 && scope == Scope::kTeam) {
      value = detail::MergeSlots<T>(detail::Exchange(detail::Encode(value)), Size());
    }
    if (Lane() == 0) storage.result = detail::Encode(value);
  }
  __syncthreads();
  return detail::Decode<T>(storage.result);
}

// A block's: the sum over the threads before this one, and over all.
JD_INLINE Weight BlockExclusiveSum(Weight weight, Weight* total) {
  uint4* slots = GetShared().team.from_warps;
  const Weight through = WarpInclusiveSum(weight);
  if (Lane() == kLanes - 1) slots[threadIdx.x / kLanes] = detail::Encode(Sum{through});
  __syncthreads();
  *total = detail::MergeSlots<Sum>(slots, kWarps).weight;
  const Weight before = detail::MergeSlots<Sum>(slots, threadIdx.x / kLanes).weight;
  __syncthreads();
  return before + through - weight;
}

}  // namespace jaxdecode::selection::team
