// Every launch shape and threshold of the selection kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/core/launch.cuh"

namespace jaxdecode::selection {

constexpr int kLanes = 32;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kLanes;
constexpr int kBlocksPerSm = 2;
constexpr int kMaxTeam = 16;

constexpr int kGroup = 32;              // tokens that a thread loads at once
constexpr int kTile = kGroup * kLanes;  // tokens that a warp loads at once
// Summaries a lane keeps across its team. This bounds shared memory at any vocabulary size.
constexpr int kMaxUnits = 160;
constexpr int kSummaryBatch = 4;  // summaries that a thread loads at once

constexpr int kBinBits = 9;
constexpr int kBins = 1 << kBinBits;
constexpr int kBinCopies = 16;  // of the rough histogram
constexpr int kListCapacity = 2048;
constexpr int kMaxListed = kListCapacity * 3 / 4;  // ranks settled by one list, with room for ties
constexpr int kDirectSort = 128;                   // keys that are sorted by comparing every pair
constexpr int kSortStep = 8;                       // keys that a thread compares at once
constexpr int kMaxGuess = 256;  // the largest k that a coarse histogram bounds well enough
// The values below the best that a first histogram of counts resolves: real logits' range.
constexpr float kCountSpan = 31;
// To guess a nucleus, what a group weighs beside its best token counts as this many equal tokens.
constexpr int kRestTokens = 4;
// The guess lists the tokens below which lie between 1 and this many times top-p's dropped mass.
constexpr float kGuessMargin = 1.3f;
constexpr int kBatch = 4;      // tokens that a thread works on at once
constexpr int kStackStep = 8;  // tokens that a thread hands its warp at once

// A draw from a whole row first settles the tokens this many nats from the best. Their score prunes
// the rest. A row guesses a score instead if it is flat, or has few tokens for each thread.
constexpr float kDrawHead = 5;
constexpr float kFlatMass = 64;  // a row is flat if it weighs this many times its best token
constexpr int kFewTokens = 48;
// A tile is sieved whole if this many of 32 samples need a hash.
constexpr int kDenseSamples = 16;

// Past this many keys an entry, each beam lists only its best few, and is asked again if need be.
constexpr int64_t kMaxMergedKeys = 65536;
constexpr int kMinBeamList = 64;
constexpr int kMergedKeysPerBlock = 4096;

struct RowWork {
  int64_t useful_blocks;
  bool uneven = false;  // whether some rows may take far longer than the others
  bool awaits = false;  // whether the kernel calls AwaitPreviousKernel
};

// Shapes a launch of `rows` teams. Each is as large as the device can hold with all running at
// once, up to the blocks that have work. Uneven rows may take two waves of larger teams instead.
// Without clusters a team is one block.
cudaError_t PlanTeams(const void* kernel, size_t shared_bytes, int64_t rows, RowWork work,
                      LaunchShape* shape);

// A block for every round of tiles.
inline int64_t UsefulBlocks(int64_t width) { return CeilDiv<int64_t>(width, kTile * kWarps); }

template <typename Args>
cudaError_t LaunchTeams(void (*kernel)(Args), size_t shared_bytes, int64_t rows, RowWork work,
                        cudaStream_t stream, const Args& args) {
  LaunchShape shape;
  const cudaError_t status =
      PlanTeams(reinterpret_cast<const void*>(kernel), shared_bytes, rows, work, &shape);
  return status == cudaSuccess ? Launch(kernel, shape, stream, args) : status;
}

}  // namespace jaxdecode::selection
