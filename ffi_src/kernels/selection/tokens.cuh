// A scanned row's tokens, as a source for the searches.
//
// A source is a set of keys, spread over a team's blocks. It has:
// - Visit(range, visit): a visit, in which some thread calls visit(key, value) for each in range;
// - size() and last_id(): at most how many keys it has, and their highest id;
// - bounds(): a cheaper source, each of whose keys stands for a key of its own that is no lower.
//
// Here a visit rereads only the groups whose maximum is high enough: for the best 50 of 150000
// tokens, about 1% of the row. Those crowd a few tiles, so the work is dealt out twice: the block
// queues the groups for its threads, and each warp stacks the tokens that it finds for its lanes.
#pragma once

#include "kernels/selection/search_storage.cuh"

namespace jaxdecode::selection {

// A lane's part of a warp's `count` tokens. Those past the last real one repeat it.
template <int kCount>
struct Batch {
  static constexpr int kSize = kCount;

  int count;
  uint32_t ids[kCount];
  float values[kCount];

  JD_INLINE bool real(int i) const { return i * kLanes + Lane() < count; }
  JD_INLINE Key key(int i) const { return MakeKey(values[i], ids[i]); }
};

// The bounds of Tokens: a key for each summary. One beyond the row has the lowest there is.
template <typename Score>
struct Summaries {
  SearchStorage& shared;
  Score score;

  JD_INLINE uint32_t last_id() const { return shared.row().width - 1; }

  template <typename Visitor>
  JD_INLINE void Visit(Range range, Visitor visit) const {
    const Units units(shared.row());
    const uint32_t last = last_id();
    ForSummaries(units, shared.scan.maxima, [&](int slot, float top, bool real) {
      const uint32_t id = min((units.FirstTile(slot) + units.unit_tiles) * kTile - 1, last);
      if (const Key key = MakeKey(score(top), id); real && range.Holds(key)) visit(key, score(top));
    });
  }
};

// The scanned row's allowed tokens, by their `score`. Each visit is a block's.
template <typename T, typename Score = Unchanged>
struct Tokens {
  static constexpr int kRun = Reader<T>::kVectorRun;

  SearchStorage& shared;
  Score score;

  JD_INLINE uint32_t size() const { return shared.row().width; }
  JD_INLINE uint32_t last_id() const { return size() - 1; }
  JD_INLINE Summaries<Score> bounds() const { return {shared, score}; }

  // Calls visit(key, value) for each token in the range.
  template <typename Visitor>
  JD_INLINE void Visit(Range range, Visitor visit) const {
    VisitBatches(range, [&](const auto& batch) {
#pragma unroll
      for (int i = 0; i < batch.kSize; ++i) {
        if (batch.real(i) && range.Holds(batch.key(i))) visit(batch.key(i), batch.values[i]);
      }
    });
  }

  // How many of the block's tokens with a value in the range this thread comes across.
  JD_INLINE Sum Count(Range range) const {
    Sum count;
    ForHits(range, 0, [&](uint32_t, uint32_t hits, bool) { count.weight += __popc(hits); });
    return count;
  }

  // Whole warps call visit(batch) with the tokens whose value is in the range, whatever their id.
  // `skipped` has a bit for each of this thread's slots to leave out.
  template <typename Visitor>
  JD_INLINE void VisitBatches(Range range, Visitor visit, uint32_t skipped = 0) const {
    constexpr int kFull = kBatch * kLanes, kRoom = kFull + kStackStep * kLanes;
    static_assert(kWarps * kRoom * sizeof(uint32_t) <= kListCapacity * sizeof(Key));
    uint32_t* stack = reinterpret_cast<uint32_t*>(List::Spare(shared.list)) + Warp() * kRoom;
    const Reader<T> reader(shared.row());
    int stacked = 0;
    ForHits(range, skipped, [&](uint32_t first, uint32_t hits, bool last) {
      bool more;
#pragma unroll 1
      do {
        const int own = min(__popc(hits), kStackStep), through = WarpInclusiveSum(own);
        uint32_t* to = stack + stacked + through - own;
#pragma unroll
        for (int i = 0; i < kStackStep; ++i, hits &= hits - 1) {
          const uint32_t id = first + Offset<kRun>(31 - __clz(hits & -hits));
          if (i < own) to[i] = id;
        }
        stacked += __shfl_sync(kAllLanes, through, kLanes - 1);
        more = __any_sync(kAllLanes, hits);
        const int enough = last && !more ? kLanes + 1 : kFull;
#pragma unroll 1
        while (stacked >= enough) visit(Unstack<kBatch>(reader, stack, stacked));
      } while (more);
    });
    if (stacked) visit(Unstack<1>(reader, stack, stacked));
  }

 private:
  // Whole warps call use(first id, hits, last) with a group for each lane, or with no hits.
  template <typename Use>
  JD_INLINE void ForHits(Range range, uint32_t skipped, Use use) const {
    const int queued = QueueGroups(range.lo, skipped);
    const Units units(shared.row());
    const Reader<T> reader(shared.row());
    const Outside outside(range.lo, range.hi);
#pragma unroll 1
    for (int from = 0; from < queued; from += kThreads) {
      const int place = from + threadIdx.x;
      const uint32_t summary = shared.queued[min(place, queued - 1)];
#pragma unroll 1
      for (uint32_t i = 0; i < units.unit_tiles; ++i) {
        const uint32_t tile = TileOf(units, summary) + i, lane = summary % kLanes;
        use(TokenId<kRun>(tile, 0, lane),
            place < queued ? reader.Hits(tile, lane, outside, score) : 0,
            from + kThreads >= queued && i + 1 == units.unit_tiles);
      }
    }
  }

  // Queues the block's groups that reach `lo`, and counts them.
  JD_INLINE int QueueGroups(Key lo, uint32_t skipped) const {
    const Units units(shared.row());
    uint32_t slots = 0;
    ForSummaries(units, shared.scan.maxima, [&](int slot, float top, bool real) {
      slots |= (real & (MakeKey(score(top), units.FirstTile(slot) * kTile) >= lo)) << slot;
    });
    slots &= ~skipped;
    const uint32_t own = __reduce_add_sync(kAllLanes, __popc(slots));
    const uint32_t thread = Thread();
    if (Lane() == 0) shared.queued_by_warp[thread / kLanes] = own;
    uint32_t any = __reduce_or_sync(kAllLanes, slots);
    __syncthreads();

    // Neighbours in a tile stay neighbours, so a dense row's loads coalesce.
    const uint32_t theirs = Lane() < kWarps ? shared.queued_by_warp[thread % kLanes] : 0;
    uint32_t place = __reduce_add_sync(kAllLanes, Lane() < Warp() ? theirs : 0);
    const uint32_t queued = __reduce_add_sync(kAllLanes, theirs);
#pragma unroll 1
    for (; any; any &= any - 1) {
      const int slot = __ffs(any) - 1;
      const uint32_t lanes = __ballot_sync(kAllLanes, slots >> slot & 1);
      if (slots >> slot & 1) {
        shared.queued[place + __popc(lanes & ((1u << Lane()) - 1))] = SummaryOf(slot);
      }
      place += __popc(lanes);
    }
    __syncthreads();
    return queued;
  }

  template <int kCount>
  JD_INLINE Batch<kCount> Unstack(const Reader<T>& reader, const uint32_t* stack,
                                  int& stacked) const {
    Batch<kCount> batch{min(stacked, kCount * kLanes)};
    stacked -= batch.count;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      batch.ids[i] = stack[stacked + min(i * kLanes + Lane(), batch.count - 1)];
    }
    __syncwarp();
    reader.Adjusted(batch.ids, batch.values);
    for (float& value : batch.values) value = score(value);
    return batch;
  }
};

}  // namespace jaxdecode::selection
