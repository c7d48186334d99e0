// Each block of the mask kernel builds one part of a row's mask in shared memory. It starts from
// the sure tokens, and a thread then walks each listed token of that part, and each token in doubt.
#include <algorithm>

#include "kernels/constraints/automaton.h"
#include "kernels/constraints/mask.h"
#include "kernels/core/launch.cuh"
#include "kernels/core/tuning.h"

namespace jaxdecode {
namespace {

using automaton::Items, automaton::NoItems;
using automaton::kAdvanceBlock, automaton::kMaskBlock, automaton::kQueued,
    automaton::kWordsInFlight;

template <typename Set>
__device__ __forceinline__ automaton::Row<Set> FindRow(const AutomatonArgs& args, uint32_t row) {
  using automaton::Array;
  const Array fields{args.state[row], args.state_size - 1u};
  const Array entries{args.entries[row], args.entry_count - 1u};
  // With one table, two reads that wait for each other are spared.
  const int table = args.table_count == 1 ? 0 : entries[max(fields[automaton::row::kEntry], 0)];
  const int64_t offset = int64_t{min(max(table, 0), args.table_count - 1)} * args.table_size;
  return {fields,
          {args.tables[row] + offset, args.table_size - 1u},
          {args.vocabulary[row], args.vocabulary_size - 1u}};
}

// Sets take more registers than three blocks on a multiprocessor would leave.
template <typename Set>
constexpr int kBlocksPerSm = std::is_same_v<Set, Items> ? 2 : automaton::kBlocksPerSm;

template <typename Set>
__global__ void __launch_bounds__(kMaskBlock, kBlocksPerSm<Set>)
    AutomatonMaskKernel(const AutomatonMaskArgs args, const int part_words) {
  static_assert(automaton::kPartWords % (kWordsInFlight * kMaskBlock) == 0);
  __shared__ uint32_t part[automaton::kPartWords];
  const int first = blockIdx.y * part_words, size = min(part_words, args.words - first);
  const int thread = threadIdx.x;
  uint32_t* out = args.out[blockIdx.x] + first;
  const auto row = FindRow<Set>(args.automaton, blockIdx.x);
  if (row.Free()) {
    for (int i = thread; i < size; i += kMaskBlock) out[i] = ~0u;
    return;
  }
  const automaton::MaskPlan plan(row);
  const auto owns = [&](int token) {
    return static_cast<uint32_t>(token / 32 - first) < size && token >= 0;
  };

  for (int base = thread; base < size; base += kWordsInFlight * kMaskBlock) {
    uint32_t sure[kWordsInFlight];
    for (int i = 0; i < kWordsInFlight; ++i) sure[i] = plan.Sure(first + base + i * kMaskBlock);
    for (int i = 0; i < kWordsInFlight; ++i) part[base + i * kMaskBlock] = sure[i];
  }
  __syncthreads();

  // The part's listed tokens are queued first, or most lanes would idle through each walk.
  __shared__ int queue[kQueued], queued;
  for (int base = 0; base < plan.list_size; base += kQueued) {
    if (thread == 0) queued = 0;
    __syncthreads();
    for (int i = base + thread; i < min(base + kQueued, plan.list_size); i += kMaskBlock) {
      if (const int token = plan.Listed(i); owns(token)) queue[atomicAdd(&queued, 1)] = token;
    }
    __syncthreads();
    for (int i = thread, count = queued; i < count; i += kMaskBlock) {
      const int token = queue[i];
      if (row.Take(token).state > automaton::kEnded) {
        atomicOr(&part[token / 32 - first], 1u << token % 32);
      }
    }
    __syncthreads();
  }

  // A warp reads 32 words, and then takes those that have a token in doubt one by one.
  for (int base = thread / kLanes * kLanes; plan.HasDoubts() && base < size; base += kMaskBlock) {
    const int lane = thread % kLanes;
    const uint32_t own = base + lane < size ? plan.InDoubt(first + base + lane) : 0;
    for (uint32_t todo = __ballot_sync(~0u, own); todo; todo &= todo - 1) {
      const int source = __ffs(todo) - 1, token = (first + base + source) * 32 + lane;
      const bool doubted = __shfl_sync(~0u, own, source) >> lane & 1;
      if (doubted && row.Take(token).state > automaton::kEnded) {
        atomicOr(&part[base + source], 1u << lane);
      }
    }
  }
  __syncthreads();

  for (int i = thread; i < args.stop_count; i += kMaskBlock) {
    const int token = args.stops[blockIdx.x][i];
    if (!owns(token)) continue;
    if (automaton::EndsLikeEos(row, token)) {
      atomicOr(&part[token / 32 - first], 1u << token % 32);
    } else if (!automaton::MayStopOn(row, token)) {
      atomicAnd(&part[token / 32 - first], ~(1u << token % 32));
    }
  }
  __syncthreads();
  for (int i = thread; i < size; i += kMaskBlock) out[i] = part[i];
}

// A warp copies a row's state, and its first thread changes the copy.
template <typename Set>
__global__ void __launch_bounds__(kAdvanceBlock)
    AutomatonAdvanceKernel(const AutomatonAdvanceArgs args) {
  const int64_t index = int64_t{blockIdx.x} * (kAdvanceBlock / kLanes) + threadIdx.x / kLanes;
  if (index >= args.automaton.rows) return;
  const auto row = FindRow<Set>(args.automaton, index);
  const int token = *args.tokens[index], lane = threadIdx.x % kLanes;
  int32_t* next = args.out[index];
  for (int i = lane; i < args.automaton.state_size; i += kLanes) next[i] = row.fields[i];
  __syncwarp();
  if (lane == 0) row.Advance(token, next);
}

}  // namespace

cudaError_t LaunchAutomatonMask(const AutomatonMaskArgs& args, cudaStream_t stream) {
  if (args.words == 0) return cudaSuccess;
  const int64_t rows = args.automaton.rows;
  const bool sets = automaton::HasMemory(args.automaton.state_size);
  const int64_t blocks = sets ? kBlocksPerSm<Items> : kBlocksPerSm<NoItems>;
  const int64_t room = blocks * DeviceAttribute(cudaDevAttrMultiProcessorCount);
  const int parts = std::max<int64_t>(room / rows, 1);
  const int part_words = std::clamp(CeilDiv(args.words, parts), kMaskBlock, automaton::kPartWords);
  const dim3 grid(rows, CeilDiv(args.words, part_words));
  const auto kernel = sets ? AutomatonMaskKernel<Items> : AutomatonMaskKernel<NoItems>;
  return Launch(kernel, {grid, kMaskBlock}, stream, args, part_words);
}

cudaError_t LaunchAutomatonAdvance(const AutomatonAdvanceArgs& args, cudaStream_t stream) {
  const dim3 grid(CeilDiv<int64_t>(args.automaton.rows, kAdvanceBlock / kLanes));
  const auto kernel = automaton::HasMemory(args.automaton.state_size)
                          ? AutomatonAdvanceKernel<Items>
                          : AutomatonAdvanceKernel<NoItems>;
  return Launch(kernel, {grid, kAdvanceBlock}, stream, args);
}

}  // namespace jaxdecode
