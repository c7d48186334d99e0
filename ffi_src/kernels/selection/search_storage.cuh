// The shared memory of every selection kernel: about 80 KB, at any vocabulary size.
#pragma once

#include "kernels/selection/reader.cuh"

namespace jaxdecode::selection {

constexpr int kMessageWords = 3;
constexpr int kSummaries = CeilDiv(kMaxUnits, kWarps) * kThreads;

struct TeamStorage {
  Word from_warps[kWarps][kMessageWords];
  Word result[kMessageWords];
  Weight warp_sums[kWarps];
  // Used in turn, since a peer may send its next message before this block has read the last.
  Word inboxes[2][kMaxTeam * kLanes];
  cluster::Mailbox mailboxes[2], delivery;
  uint32_t exchanges, deliveries;
};

struct RowStorage {
  RowView view;
  float maxima[kSummaries];
  uint16_t queued[kSummaries];  // the summaries that a visit rereads, by index
  uint32_t queued_by_warp[kWarps];
};

struct SortStorage {
  Key splitters[kDirectSort];
  uint32_t starts[kDirectSort + 1];
  uint8_t buckets[kListCapacity];
};

// Each has room for the zeros that a sort pads it with.
struct alignas(16) ListStorage {
  Key found[kListCapacity + kLanes];     // by this block
  Key gathered[kListCapacity + kLanes];  // from the whole team, in its first block
  uint32_t count;
};

struct Shared {
  TeamStorage team;
  RowStorage row;
  uint4 counts[kLanes];  // a guess's histogram
  union {
    float2 sums[kSummaries];  // from a row's scan until the first list or histogram
    struct {
      Weight bins[kBins];
      union {
        ListStorage list;
        uint4 copies[kBins * kBinCopies / 4];
      };
      SortStorage sort;
    } search;
  };
};

JD_INLINE Shared& GetShared() {
  extern __shared__ uint4 dynamic_shared[];
  return *reinterpret_cast<Shared*>(dynamic_shared);
}

}  // namespace jaxdecode::selection
