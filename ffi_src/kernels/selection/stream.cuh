// Reads a whole row once, at the speed of memory.
//
// The row's units are dealt out to the team's warps in turn, and a warp's s-th unit is its slot s.
// Each warp starts the loads of its next tile before it works on the one that it has.
#pragma once

#include "kernels/selection/reader.cuh"
#include "kernels/selection/team.cuh"

namespace jaxdecode::selection {

// This warp's units, by slot. It takes the whole warp to construct them.
struct Units {
  uint32_t tiles, unit_tiles, first, stride;

  JD_INLINE explicit Units(const RowView& view) : tiles(view.tiles), unit_tiles(view.unit_tiles) {
    first = team::WarpIndex() * unit_tiles, stride = team::Warps() * unit_tiles;
  }

  JD_INLINE uint32_t FirstTile(int slot) const { return first + slot * stride; }
  // The number of a slot's unit in the row.
  JD_INLINE static uint32_t Index(int slot) {
    return team::WarpIndex(threadIdx.x / kLanes) + slot * team::Warps();
  }

  template <typename Use>
  JD_INLINE void ForSlots(Use use) const {
#pragma unroll 1
    for (int slot = 0; FirstTile(slot) < tiles; ++slot) use(slot);
  }

  // Calls use(tile, whether it is the last) for the tiles of a unit.
  template <typename Use>
  JD_INLINE void ForTiles(int slot, Use use) const {
    uint32_t tile = FirstTile(slot);
    const uint32_t end = min(tile + unit_tiles, tiles);
#pragma unroll 1
    do {
      use(tile, tile + 1 == end);
    } while (++tile < end);
  }
};

// The stages of reader.cuh.
enum class Stage { kRaw, kAdjusted, kMasked };

// A warp's. It starts the first loads as it is constructed.
template <typename T>
class Stream {
 public:
  JD_INLINE explicit Stream(const RowView& view) : Stream(view, view.edits) {}

  // `edits` is as for Reader.
  JD_INLINE Stream(const RowView& view, const Edits& edits) : units_(view), reader_(view, edits) {
    if (units_.first >= units_.tiles) return;
    WithPlain(
        [&](auto plain) { reader_.template Fetch<decltype(plain)::value>(units_.first, next_); });
  }

  // Calls observe(stage, tile, group, largest) at each stage of each group, and finish(slot) after
  // each unit. The group is right only up to the stage `last_read`. After it only `largest` is, and
  // then only at kMasked.
  template <typename Observe, typename Finish>
  JD_INLINE void Run(Observe observe, Finish finish, Stage last_read = Stage::kMasked) {
    WithPlain([&](auto plain) { Run<decltype(plain)::value>(observe, finish, last_read); });
  }

 private:
  template <typename Use>
  JD_INLINE void WithPlain(Use use) const {
    if (reader_.plain()) return use(std::true_type{});
    use(std::false_type{});
  }

  template <bool kPlain, typename Observe, typename Finish>
  JD_INLINE void Run(Observe observe, Finish finish, Stage last_read) {
    // In a loop within a loop, the compiler would wait for the next tile before `finish`.
    int slot = 0;
#pragma unroll 1
    for (uint32_t tile = units_.first, left = units_.unit_tiles; tile < units_.tiles;) {
      const bool last = --left == 0 || tile + 1 == units_.tiles;
      const uint32_t following = last ? units_.FirstTile(slot + 1) : tile + 1;
      Step<kPlain>(tile, following, observe, last_read);
      if (last) finish(slot++), left = units_.unit_tiles;
      tile = following;
    }
  }

  template <bool kPlain, typename Observe>
  JD_INLINE void Step(uint32_t tile, uint32_t following, Observe observe, Stage last_read) {
    Group x;
    float largest = reader_.template Unpack<kPlain>(tile, next_, x);
    const uint32_t mask_word = next_.mask_word, seen_word = next_.seen_word;
    if (following < units_.tiles) reader_.template Fetch<kPlain>(following, next_);

    observe(Stage::kRaw, tile, x, largest);
    const bool adjusts = !kPlain && reader_.adjusts();
    if (adjusts) reader_.Adjust(tile, x), largest = Largest(x);
    if constexpr (kEdited<T>) {
      if (last_read == Stage::kRaw && !adjusts) {
        largest = reader_.LargestEdited(tile, mask_word, seen_word, x, largest);
        return observe(Stage::kMasked, tile, x, largest);
      }
      reader_.Edit(tile, seen_word, x), largest = Largest(x);
    }
    observe(Stage::kAdjusted, tile, x, largest);
    if (reader_.Bans(mask_word)) {
      if (last_read == Stage::kMasked) reader_.Ban(mask_word, x), largest = Largest(x);
      if (last_read != Stage::kMasked) largest = reader_.LargestAllowed(mask_word, x);
    }
    observe(Stage::kMasked, tile, x, largest);
  }

  Units units_;
  Reader<T> reader_;
  typename Reader<T>::Fetched next_;
};

}  // namespace jaxdecode::selection
