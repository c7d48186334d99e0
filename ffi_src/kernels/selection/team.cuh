// A team is the blocks that work on one row: a cluster, or one block where there are no clusters.
// Its first block leads, and settles whatever one block must.
//
// A merge goes across each warp, through shared memory to the block's first warp, and from there to
// every other block's inbox. Blocks only ever send to each other, and wait only for what they are
// sent. So none reads another's memory, and each may leave as soon as it is done. They send
// words of 64 bits, and wait on the mailboxes of core/ptx.cuh.
//
// In this folder every thread of the team must make the same calls, unless a comment says that a
// function is "a block's", "a warp's", "the first warp's" or "a thread's".
#pragma once

#include <cstring>

#include "kernels/core/launch.cuh"
#include "kernels/selection/reductions.cuh"

namespace jaxdecode::selection {

constexpr int kMessageWords = 3;  // the size of the largest value that can be merged
constexpr int kMaxTotals = 3;     // that one kernel takes: see total.cuh

struct TeamStorage {
  Word from_warps[kWarps][kMessageWords];
  Word result[kMessageWords];
  Weight warp_sums[kWarps];
  // Used in turn, since a peer may send its next message before this block has read the last.
  Word inboxes[2][kMaxTeam * kLanes];
  cluster::Mailbox mailboxes[2], delivery, totals[kMaxTotals];
  uint32_t exchanges, deliveries;
};

// A value as the words in which it is stored and sent.
template <typename T>
struct Words {
  static constexpr int kCount = CeilDiv(sizeof(T), sizeof(Word));
  static_assert(kCount <= kMessageWords);
  Word words[kCount] = {};

  JD_INLINE static void Store(T value, Word* slot) {
    Words all;
    memcpy(all.words, &value, sizeof(T));
    for (int i = 0; i < kCount; ++i) slot[i] = all.words[i];
  }

  JD_INLINE static T Load(const Word* slot) {
    Words all;
    for (int i = 0; i < kCount; ++i) all.words[i] = slot[i];
    T value;
    memcpy(static_cast<void*>(&value), all.words, sizeof(T));
    return value;
  }
};

namespace team {

// The team's row.
JD_INLINE uint32_t Index() { return blockIdx.x; }
JD_INLINE int Size() { return cluster::Size(); }
JD_INLINE bool Leads() { return cluster::Rank() == 0; }
JD_INLINE int Warps() { return Size() * kWarps; }
// Neighbouring warps lie in different blocks, which spreads a row's crowded low ids.
JD_INLINE int WarpIndex(int warp = Warp()) { return warp * Size() + cluster::Rank(); }

// Announces this block to its peers. Join must come before any send. Work until then is free.
JD_INLINE void Start(TeamStorage& storage) {
  if (Size() == 1) return;
  if (threadIdx.x == 0) {
    storage.exchanges = storage.deliveries = 0;
    for (auto& box : storage.mailboxes) cluster::Open(&box);
    cluster::Open(&storage.delivery);
    for (auto& box : storage.totals) cluster::Open(&box);
    cluster::PublishMailboxes();
  }
  cluster::Arrive();
}

JD_INLINE void Join() {
  if (Size() > 1) cluster::Wait();
}

// A warp's: waits until `bytes` have come to `box`, for the `round`-th time.
JD_INLINE void Await(cluster::Mailbox* box, uint32_t bytes, uint32_t round) {
  if (Lane() == 0) cluster::Expect(box, bytes);
  cluster::Receive(box, round % 2);
}

namespace detail {

// A warp's: the counter's value, which it then raises.
JD_INLINE uint32_t Next(uint32_t* counter) {
  return __shfl_sync(kAllLanes, Lane() == 0 ? (*counter)++ : 0, 0);
}

}  // namespace detail

// The first warp's: sends `value` to every block. Lane r gets block r's, and the other lanes T{}.
template <typename T>
JD_INLINE T Exchange(TeamStorage& storage, T value) {
  if (Size() == 1) return Lane() == 0 ? value : T{};
  const uint32_t exchange = detail::Next(&storage.exchanges), turn = exchange % 2;
  Word* inbox = storage.inboxes[turn];
  if (Lane() < Size()) {
    Words<T> message;
    Words<T>::Store(value, message.words);
    for (int i = 0; i < Words<T>::kCount; ++i) {
      Word* slot = inbox + cluster::Rank() * kMessageWords + i;
      cluster::Send(message.words[i], slot, &storage.mailboxes[turn], Lane());
    }
  }
  Await(&storage.mailboxes[turn], Size() * sizeof(Words<T>), exchange / 2);
  return Lane() < Size() ? Words<T>::Load(inbox + Lane() * kMessageWords) : T{};
}

// The first warp's: each lane's word, summed over the same lane of every block.
JD_INLINE Word SumByLane(TeamStorage& storage, Word word) {
  if (Size() == 1) return word;
  const uint32_t exchange = detail::Next(&storage.exchanges), turn = exchange % 2;
  Word* inbox = storage.inboxes[turn] + Lane();
#pragma unroll 4
  for (int rank = 0; rank < Size(); ++rank) {
    cluster::Send(word, inbox + cluster::Rank() * kLanes, &storage.mailboxes[turn], rank);
  }
  Await(&storage.mailboxes[turn], Size() * kLanes * sizeof(Word), exchange / 2);
  Word sum = 0;
#pragma unroll 4
  for (int rank = 0; rank < Size(); ++rank) sum += inbox[rank * kLanes];
  return sum;
}

// Copies this block's `count` words to `to` in the first block, which waits for `total` in all.
JD_INLINE void Deliver(TeamStorage& storage, const Word* from, uint32_t count, Word* to,
                       uint32_t total) {
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < count; i += kThreads) {
    cluster::Send(from[i], to + i, &storage.delivery, 0);
  }
  if (!Leads()) return;
  if (Warp() == 0) {
    Await(&storage.delivery, total * sizeof(Word), detail::Next(&storage.deliveries));
  }
  __syncthreads();
}

// A block's: once all threads have come, the first warp calls `work` and all get its result.
// Meanwhile each other warp calls aside(its number, from 1).
template <typename Work, typename Aside = Nothing>
JD_INLINE auto ByFirstWarp(TeamStorage& storage, Work work, Aside aside = {}) {
  using Result = Words<decltype(work())>;
  Word* slot = storage.result;
  __syncthreads();
  if (const int warp = Warp(); warp != 0) {
    aside(warp);
  } else {
    const auto result = work();
    if (Lane() == 0) Result::Store(result, slot);
  }
  __syncthreads();
  return Result::Load(slot);
}

// A block's: ByFirstWarp, where `work` takes the merge of every thread's value.
template <typename T, typename Work, typename Aside = Nothing>
JD_INLINE auto WithMerged(TeamStorage& storage, T value, Work work, Aside aside = {}) {
  auto& slots = storage.from_warps;
  const uint32_t thread = Thread();
  value = value.AcrossWarp();
  if (Lane() == 0) Words<T>::Store(value, slots[thread / kLanes]);
  const auto merge = [&] {
    return work((Lane() < kWarps ? Words<T>::Load(slots[thread]) : T{}).AcrossWarp());
  };
  return ByFirstWarp(storage, merge, aside);
}

// Merges every thread's value. A block that is `alone` merges only its own threads'.
template <typename T, typename Aside = Nothing>
JD_INLINE T Reduce(TeamStorage& storage, T value, bool alone = false, Aside aside = {}) {
  const auto exchange = [&](T merged) {
    return alone || Size() == 1 ? merged : Exchange(storage, merged).AcrossWarp();
  };
  return WithMerged(storage, value, exchange, aside);
}

// A block's: the sum over the threads before this one, and over all.
JD_INLINE Weight BlockExclusiveSum(TeamStorage& storage, Weight weight, Weight* total) {
  Weight* sums = storage.warp_sums;
  const Weight through = WarpInclusiveSum(weight);
  if (Lane() == kLanes - 1) sums[threadIdx.x / kLanes] = through;
  __syncthreads();
  Weight before = 0;
  *total = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp == threadIdx.x / kLanes) before = *total;
    *total += sums[warp];
  }
  return before + through - weight;
}

}  // namespace team
}  // namespace jaxdecode::selection
