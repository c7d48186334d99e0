// The shared memory of a search: about 80 KB, at any vocabulary size.
//
// A search finds a cut in a scanned row, with the steps in tokens.cuh, guess.cuh and histogram.cuh.
// A step that reads some of the row's tokens again is a visit. The kernel owns this storage, and
// passes it to each step.
#pragma once

#include "kernels/selection/scan.cuh"
#include "kernels/selection/sort.cuh"

namespace jaxdecode::selection {

struct SearchStorage {
  TeamStorage team;
  ScanStorage scan;
  alignas(16) uint16_t queued[kSummaries];  // the summaries that a visit rereads, by index
  uint32_t queued_by_warp[kWarps];
  uint4 counts[kLanes];  // a guess's histogram
  union {
    SumStorage sums;  // from the scan until the first visit, list or histogram
    struct {
      Weight bins[kBins];
      union {
        ListStorage list;
        uint4 copies[kBins * kBinCopies / 4];  // of the rough histogram
      };
      SortStorage sort;
    };
  };

  JD_INLINE const RowView& row() const { return scan.view; }
  // Room for a `T` that nothing else uses before the first visit.
  template <typename T>
  JD_INLINE T& UntilFirstVisit() {
    static_assert(sizeof(T) <= sizeof queued);
    return *reinterpret_cast<T*>(queued);
  }

  JD_INLINE List NewList() { return {team, list}; }
  // The first block's: the `count` keys of the list that was last closed, best first.
  JD_INLINE const Key* SortedList(int count) { return SortGathered(list, sort, count); }
};

}  // namespace jaxdecode::selection
