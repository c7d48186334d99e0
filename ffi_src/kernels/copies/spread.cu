#include "kernels/copies/spread.h"
#include "kernels/core/lines.cuh"

namespace jaxdecode {
namespace {

using lines::Clamp;
using namespace spread;

constexpr int kWarps = lines::kBlock / 32;

// Elements [first, first + length) of a row's lines come from `source`, and the rest are `fill`.
template <typename T>
struct Run {
  const T* source;
  int64_t first;
  int64_t length;
  T fill;
};

template <typename T>
__device__ Run<T> FindRun(const SpreadArgs& args, uint32_t row) {
  const int64_t size = args.source_length;
  const int64_t start = Clamp<int64_t>(args.starts.value_or(row, 0), 0, size);
  const int64_t end = Clamp<int64_t>(args.ends.value_or(row, size), start, size);
  const int64_t length = Clamp<int64_t>(end - start, 0, args.window);
  return {static_cast<const T*>(args.source[row]) + start, args.pad_left ? args.window - length : 0,
          length, args.fill ? *static_cast<const T*>(args.fill[row]) : T{}};
}

template <typename T>
__global__ void __launch_bounds__(lines::kBlock, kBlocksPerSm)
    SpreadKernel(const SpreadArgs args, const lines::Plan plan, const int64_t groups) {
  lines::Piece piece;
  if (!plan.Find(piece)) return;
  const int64_t row = groups == 1 ? piece.line : piece.line / groups;
  const int64_t first_beam = (piece.line - row * groups) * kBeamsPerCrew;
  const int beams = static_cast<int>(Clamp<int64_t>(args.beams - first_beam, 0, kBeamsPerCrew));
  const int copies = static_cast<int>(Clamp<int64_t>(args.copies - first_beam, 0, beams));
  const Run<T> run = FindRun<T>(args, row);
  const int begin = piece.Locate(run.first), end = piece.Locate(run.first + run.length);
  T* const out = static_cast<T*>(args.out[row]) + first_beam * args.width + piece.begin;

#pragma unroll 1
  for (int beam = end - begin == piece.count() ? copies : 0; beam < beams; ++beam) {
    lines::FillAround(piece.crew, out + beam * args.width, run.fill, piece.count(), begin,
                      beam < copies ? end : begin);
  }
  if (begin == end) return;
  const T* from = run.source + (piece.begin + begin - run.first);
  T* to = out + begin;
#pragma unroll 1
  for (int beam = 0; beam < copies; ++beam, to += args.width) {
    if (to != from) lines::Copy(piece.crew, to, from, end - begin);
  }
}

// A block reads a tile along the slots, and writes it along the rows and their beams.
template <typename T>
__global__ void __launch_bounds__(lines::kBlock)
    TimeMajorKernel(const SpreadArgs args, const int32_t* first_slot, const uint32_t row_tiles) {
  __shared__ Run<T> runs[kTile];
  __shared__ T tile[kTile][kTile + 1];
  const int64_t row0 = int64_t{blockIdx.x % row_tiles} * kTile;
  const int64_t slot0 = int64_t{blockIdx.x / row_tiles} * kTile;
  const int rows = static_cast<int>(Clamp<int64_t>(args.rows - row0, 0, kTile));
  const int slots = static_cast<int>(Clamp<int64_t>(args.width - slot0, 0, kTile));
  const int thread = threadIdx.x;

  const int64_t slot = *first_slot + slot0 + thread % kTile;
  if (thread < rows) runs[thread] = FindRun<T>(args, row0 + thread);
  __syncthreads();

  constexpr int kRowStep = lines::kBlock / kTile;
  T held[kTile / kRowStep];
#pragma unroll
  for (int i = 0; i < kTile / kRowStep; ++i) {
    const int row = thread / kTile + i * kRowStep;
    held[i] = T{};
    if (row < rows) {
      const Run<T> run = runs[row];
      const int64_t offset = slot - run.first;
      held[i] = offset >= 0 && offset < run.length ? run.source[offset] : run.fill;
    }
  }
#pragma unroll
  for (int i = 0; i < kTile / kRowStep; ++i) {
    tile[thread / kTile + i * kRowStep][thread % kTile] = held[i];
  }
  __syncthreads();

  const int64_t stride = args.rows * args.beams;
  T* out = static_cast<T*>(args.out.data) + slot0 * stride + row0 * args.beams;
  for (int64_t column = thread % 32; column < rows * args.beams; column += 32) {
    const T* row = tile[column / args.beams];
#pragma unroll
    for (int i = 0; i < kTile / kWarps; ++i) {
      const int t = thread / 32 + i * kWarps;
      if (t < slots) out[t * stride + column] = row[t];
    }
  }
}

}  // namespace

cudaError_t LaunchSpread(const SpreadArgs& args, cudaStream_t stream) {
  if (args.width == 0) return cudaSuccess;
  const int64_t groups = CeilDiv<int64_t>(args.beams, kBeamsPerCrew);
  return lines::WithElementBytes(args.element_bytes, [&](auto element) {
    const lines::Plan plan(args.rows * groups, args.width, sizeof(element));
    return Launch(SpreadKernel<decltype(element)>, plan.shape(), stream, args, plan, groups);
  });
}

cudaError_t LaunchSpreadTimeMajor(const SpreadArgs& args, const int32_t* first_slot,
                                  cudaStream_t stream) {
  const auto row_tiles = static_cast<uint32_t>(CeilDiv<int64_t>(args.rows, kTile));
  const auto slot_tiles = static_cast<uint32_t>(CeilDiv<int64_t>(args.width, kTile));
  const LaunchShape shape{dim3(row_tiles * slot_tiles), dim3(lines::kBlock)};
  return lines::WithElementBytes(args.element_bytes, [&](auto element) {
    // No token is 16 bytes wide, and such a tile would not fit in shared memory.
    if constexpr (sizeof(element) > 8) {
      return cudaErrorInvalidValue;
    } else {
      return Launch(TimeMajorKernel<decltype(element)>, shape, stream, args, first_slot, row_tiles);
    }
  });
}

}  // namespace jaxdecode
