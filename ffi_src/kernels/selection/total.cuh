// A total is a whole row's Normaliser or Moments, with the same bits from a team of any size.
//
// As a warp finishes a unit, it merges its lanes' sums and writes the result in a table, in every
// block of the team. One warp of each block then merges the table. Both merges have a fixed order,
// and a unit never depends on the team. So the sampler and the scorer agree at any batch size,
// though they share a row out differently.
#pragma once

#include "kernels/selection/normaliser.cuh"
#include "kernels/selection/stream.cuh"

namespace jaxdecode::selection {

template <typename Sums>
struct TotalStorage {
  Word units[kMaxUnits][Words<Sums>::kCount];

  JD_INLINE Sums operator[](uint32_t unit) const { return Words<Sums>::Load(units[unit]); }
};

constexpr int kLaneUnits = CeilDiv(kMaxUnits, kLanes);

// A warp's: calls use(i, unit, real) with the lane's share of a row's table.
template <typename Use>
JD_INLINE void ForLaneUnits(const RowView& view, Use use) {
#pragma unroll
  for (int i = 0; i < kLaneUnits; ++i) {
    const uint32_t unit = i * kLanes + Lane();
    use(i, unit, unit * view.unit_tiles < view.tiles);
  }
}

template <typename Sums>
class Total {
 public:
  // A kernel's totals each have their own `number`, below kMaxTotals.
  JD_INLINE Total(TeamStorage& team, int number, TotalStorage<Sums>& table, float rate)
      : box_(&team.totals[number]), table_(table), rate_(rate) {}

  // A warp's: takes each lane's sums over a unit. The team must have joined.
  JD_INLINE void Record(int slot, Sums own) const { Send(slot, OfUnit(own)); }

  // The two steps of Record. Several totals' first steps overlap if they stand side by side.
  JD_INLINE Sums OfUnit(Sums own) const { return MergeAcrossWarp<Sums, 1>({own}, rate_); }
  JD_INLINE void Send(int slot, Sums merged) const {
    Words<Sums> unit;
    Words<Sums>::Store(merged, unit.words);
    if (Lane() >= team::Size()) return;
    Word* entry = table_.units[Units::Index(slot)];
    for (int i = 0; i < unit.kCount; ++i) {
      if (team::Size() == 1) {
        entry[i] = unit.words[i];
      } else {
        cluster::Send(unit.words[i], entry + i, box_, Lane());
      }
    }
  }

  // One warp of each block must call this, after a barrier that follows the block's last Record.
  JD_INLINE Sums Merge(const RowView& view) const {
    if (team::Size() > 1) {
      team::Await(box_, CeilDiv(view.tiles, view.unit_tiles) * sizeof(Words<Sums>), 0);
    }
    Sums parts[kLaneUnits];
    ForLaneUnits(view, [&](int i, uint32_t unit, bool real) {
      if (real) parts[i] = table_[unit];
    });
    return MergeAcrossWarp(parts, rate_);
  }

  JD_INLINE void MergeInto(Sums& total, const RowView& view) const {
    const Sums merged = Merge(view);
    if (Lane() == 0) total = merged;
  }

 private:
  cluster::Mailbox* box_;
  TotalStorage<Sums>& table_;
  float rate_;
};

}  // namespace jaxdecode::selection
