// A block serves one entry of one leaf. It lists the beams that move and the span of their slots,
// then walks that span in tiles. A tile is a few columns of all those beams, and the block holds
// it whole in registers before writing any of it, which makes any parents safe in place.
//
// The span is known only on the device, so the grid is sized by the card, and several blocks (a
// leaf's lanes) take an entry's tiles in turn.
#include <algorithm>
#include <climits>
#include <cmath>

#include "kernels/beams/reorder_beams.h"
#include "kernels/core/lines.cuh"

namespace jaxdecode {
namespace {

using namespace reorder;

constexpr int kLeavesPerLaunch = 48;  // what fits in 4 KB of parameters

struct Leaves {
  ReorderLeaf leaf[kLeavesPerLaunch];
  int unit_bytes[kLeavesPerLaunch];
  unsigned first_lane[kLeavesPerLaunch + 1];
};

struct Move {
  int16_t beam;
  int16_t parent;
  int start;
  int stop;
};

struct Moves {
  Move move[kMaxReorderBeams];
  int count;
  int start;  // of the span
  int stop;
};

// The most columns, a power of two, of which `threads` can hold `beams` beams.
__host__ __device__ int TileWidth(int threads, int beams) {
  int width = threads;
  while (width * beams > threads * kHeld) width /= 2;
  return width;
}

__device__ void ListMoves(const ReorderArgs& args, const ReorderLeaf& leaf, uint32_t row,
                          Moves& moves) {
  if (threadIdx.x == 0) moves.count = 0, moves.start = INT_MAX, moves.stop = 0;
  __syncthreads();
  // A shard may begin at any slot.
  const int64_t first_slot = args.slots.value_or(row, 0);
  for (int beam = threadIdx.x; beam < args.beams; beam += blockDim.x) {
    const auto slot = [&](const SlotBound& bound, int otherwise) {
      if (!leaf.timed || !bound.values) return otherwise;
      const int64_t value = bound.values[row][bound.per_beam ? beam : 0];
      return static_cast<int>(lines::Clamp<int64_t>(value - first_slot, 0, leaf.slots));
    };
    const int parent = args.parents[row][beam];
    const int start = slot(args.start, 0), stop = slot(args.stop, leaf.slots);
    const bool follows = parent != beam && parent >= 0 && parent < args.beams && start < stop;
    const bool whole = leaf.in != leaf.out;
    if (!follows && !whole) continue;
    moves.move[atomicAdd(&moves.count, 1)] = {
        static_cast<int16_t>(beam), static_cast<int16_t>(follows ? parent : beam), start, stop};
    atomicMin(&moves.start, whole ? 0 : start);
    atomicMax(&moves.stop, whole ? leaf.slots : stop);
  }
  __syncthreads();
}

// `leaf` points at the block's entry.
template <typename Unit>
__device__ void MoveTiles(const ReorderLeaf& leaf, const Moves& moves, int lane, int lanes) {
  const int count = moves.count, width = TileWidth(blockDim.x, count);
  const int first_move = threadIdx.x / width, move_step = blockDim.x / width;
  const uint64_t units = leaf.slot_bytes / sizeof(Unit), span = moves.stop - moves.start;
  const uint64_t columns = leaf.segments * span * units;
  const bool whole = leaf.in != leaf.out;

  for (uint64_t tile = lane * width; tile < columns; tile += lanes * width) {
    const uint64_t column = tile + (threadIdx.x & (width - 1));
    const uint64_t line = column / units, segment = leaf.segments == 1 ? 0 : line / span;
    const int slot = moves.start + static_cast<int>(line - segment * span);
    const int64_t offset =
        (segment * leaf.slots + slot) * leaf.slot_stride + (column - line * units) * sizeof(Unit);

    Unit held[kHeld] = {};
    unsigned loaded = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int index = first_move + i * move_step;
      if (index >= count || column >= columns) break;
      const Move move = moves.move[index];
      const bool inside = move.start <= slot && slot < move.stop;
      if (!inside && !whole) continue;
      const int from = inside ? move.parent : move.beam;
      held[i] = *reinterpret_cast<const Unit*>(leaf.in + offset + from * leaf.beam_bytes);
      loaded |= 1u << i;
    }
    // With few beams, one thread holds a whole column and has no other to wait for.
    if (move_step > 1) __syncthreads();
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (!(loaded >> i & 1)) continue;
      const int to = moves.move[first_move + i * move_step].beam;
      *reinterpret_cast<Unit*>(leaf.out + offset + to * leaf.beam_bytes) = held[i];
    }
  }
}

__global__ void __launch_bounds__(kMaxBlock, 2)
    ReorderKernel(const ReorderArgs args, const Leaves leaves) {
  __shared__ Moves moves;
  int index = 0;
#pragma unroll
  for (int i = 1; i < kLeavesPerLaunch; ++i) index += leaves.first_lane[i] <= blockIdx.y;
  const int lane = blockIdx.y - leaves.first_lane[index];
  const int lanes = leaves.first_lane[index + 1] - leaves.first_lane[index];
  ReorderLeaf leaf = leaves.leaf[index];

  // Where the slots are a row axis, the blocks count only the rows of the first slot.
  const RowMap slots = args.slots.map;
  const uint32_t row =
      blockIdx.x / slots.repeat * slots.repeat * slots.count + blockIdx.x % slots.repeat;
  ListMoves(args, leaf, row, moves);
  if (moves.count == 0) return;

  leaf.in += row * leaf.beam_bytes * args.beams;
  leaf.out += row * leaf.beam_bytes * args.beams;
  switch (leaves.unit_bytes[index]) {
    case 16:
      return MoveTiles<uint4>(leaf, moves, lane, lanes);
    case 8:
      return MoveTiles<uint64_t>(leaf, moves, lane, lanes);
    case 4:
      return MoveTiles<uint32_t>(leaf, moves, lane, lanes);
    case 2:
      return MoveTiles<uint16_t>(leaf, moves, lane, lanes);
    default:
      return MoveTiles<uint8_t>(leaf, moves, lane, lanes);
  }
}

// The widest access that keeps every slot of the leaf aligned.
int UnitBytes(const ReorderLeaf& leaf) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(leaf.in) |
                        reinterpret_cast<uintptr_t>(leaf.out) | leaf.slot_bytes | sizeof(uint4);
  return static_cast<int>(bits & (~bits + 1));
}

int64_t BytesPerBeam(const ReorderLeaf& leaf) {
  return leaf.segments * leaf.slots * leaf.slot_bytes;
}

}  // namespace

cudaError_t LaunchReorder(const ReorderArgs& args, const std::vector<ReorderLeaf>& leaves,
                          cudaStream_t stream) {
  const int threads = args.beams > kManyBeams ? kMaxBlock : kMaxBlock / 2;
  const int64_t entries = args.rows / args.slots.map.count;
  const int blocks = kBlocksPerMultiprocessor * DeviceAttribute(cudaDevAttrMultiProcessorCount);

  for (size_t first = 0; first < leaves.size(); first += kLeavesPerLaunch) {
    const int count = static_cast<int>(std::min<size_t>(kLeavesPerLaunch, leaves.size() - first));
    Leaves batch{};
    std::copy_n(leaves.begin() + first, count, batch.leaf);
    double total = 0;
    for (int i = 0; i < count; ++i) total += BytesPerBeam(batch.leaf[i]);

    // Each leaf gets blocks in proportion to its size, and no more than it can have tiles.
    for (int i = 0; i < count; ++i) {
      const int64_t bytes = BytesPerBeam(batch.leaf[i]);
      batch.unit_bytes[i] = UnitBytes(batch.leaf[i]);
      const int64_t tiles =
          CeilDiv<int64_t>(bytes, batch.unit_bytes[i] * TileWidth(threads, args.beams));
      const auto share = static_cast<int64_t>(std::ceil(bytes / total * blocks / entries));
      batch.first_lane[i + 1] = batch.first_lane[i] + std::clamp<int64_t>(share, 1, tiles);
    }
    std::fill(batch.first_lane + count + 1, std::end(batch.first_lane), UINT_MAX);
    const dim3 grid(static_cast<unsigned>(entries), batch.first_lane[count]);
    if (const cudaError_t status =
            Launch(ReorderKernel, {grid, dim3(threads)}, stream, args, batch)) {
      return status;
    }
  }
  return cudaSuccess;
}

}  // namespace jaxdecode
