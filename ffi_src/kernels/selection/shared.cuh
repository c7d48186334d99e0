// The shared memory of every selection kernel: about 61 KB, at any vocabulary size.
#pragma once

#include "kernels/selection/reader.cuh"

namespace jaxdecode::selection {

struct TeamStorage {
  uint4 from_warps[kWarps];
  uint4 result;
  // Used in turn, since a peer may send its next message before this block has read the last.
  uint4 from_blocks[2][kMaxTeam];
  cluster::Mailbox mailboxes[2];
  uint32_t exchanges;
};

struct RowStorage {
  RowView view;
  float maxima[kMaxUnits * kLanes];
};

struct HistogramStorage {
  Weight bins[kBins];
  Weight segments[kBins / kLanes];
  Weight ahead, inside;
  int bin;
};

struct SortStorage {
  Key splitters[kDirectSort];
  uint32_t starts[kDirectSort + 1];
};

struct ListStorage {
  Key found[kListCapacity];     // by this block
  Key gathered[kListCapacity];  // from the whole team, in its first block
  Weight count;
};

struct Shared {
  TeamStorage team;
  RowStorage row;
  union {
    float2 sums[kMaxUnits * kLanes];  // from a row's scan until its total mass is taken
    struct {
      HistogramStorage histogram;
      ListStorage list;
      SortStorage sort;
    } search;
  };
};

JD_INLINE Shared& GetShared() {
  extern __shared__ uint4 dynamic_shared[];
  return *reinterpret_cast<Shared*>(dynamic_shared);
}

}  // namespace jaxdecode::selection
