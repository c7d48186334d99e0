// A block takes a slice of a row's vocabulary. It reads the whole history, and counts and lists the
// tokens of its slice in shared memory. Then it writes the new logit of each one listed. Counts are
// integers, so the result does not depend on the order of the list.
#include "kernels/core/lines.cuh"
#include "kernels/sampling/apply_penalties.h"
#include "kernels/sampling/penalties.cuh"

namespace jaxdecode {
namespace {

using namespace penalties;

constexpr uint32_t kInPrompt = 1u << 31;  // the bits below count occurrences in `generated`

// Calls `visit(token - begin)` for this thread's share of the tokens in [begin, begin + count).
template <typename Visit>
__device__ void ForTokens(const int32_t* tokens, int64_t length, uint32_t begin, uint32_t count,
                          Visit visit) {
  constexpr int kRound = lines::kBlock * kInFlight;
#pragma unroll 1
  for (; length > 0; length -= kRound, tokens += kRound) {
    const uint32_t left = length < kRound ? static_cast<uint32_t>(length) : kRound;
    int32_t held[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t at = threadIdx.x + i * lines::kBlock;
      held[i] = at < left ? tokens[at] : -1;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const uint32_t place = held[i] - begin; place < count) visit(place);
    }
  }
}

template <typename T, int kHeld, bool kInPlace>
__global__ void __launch_bounds__(lines::kBlock)
    ApplyPenaltiesKernel(const ApplyPenaltiesArgs args) {
  constexpr int kSlice = lines::kBlock * kHeld;
  __shared__ uint32_t counters[kSlice], listed;
  __shared__ uint16_t list[kSlice];
  const uint32_t row = lines::GridRow();
  if (row >= args.rows) return;
  const int begin = blockIdx.x * kSlice, count = min(args.width - begin, kSlice);
  const T* in = static_cast<const T*>(args.logits[row]) + begin;
  float* out = args.out[row] + begin;
  const auto for_places = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int place = threadIdx.x + i * lines::kBlock;
      if (place < count) visit(i, place);
    }
  };

  // These loads travel while the history is counted.
  const Penalties penalise = Penalties::Of(args.penalties, row);
  T held[kHeld] = {};
  if (!kInPlace) for_places([&](int i, int place) { held[i] = in[place]; });

#pragma unroll
  for (int i = 0; i < kHeld; ++i) counters[threadIdx.x + i * lines::kBlock] = 0;
  if (threadIdx.x == 0) listed = 0;
  __syncthreads();
  const auto list_once = [&](uint32_t place, uint32_t before) {
    if (before == 0) list[atomicAdd(&listed, 1u)] = static_cast<uint16_t>(place);
  };
  ForTokens(args.generated[row], args.generated_length, begin, count,
            [&](uint32_t place) { list_once(place, atomicAdd(counters + place, 1u)); });
  ForTokens(args.prompt[row], args.prompt_length, begin, count,
            [&](uint32_t place) { list_once(place, atomicOr(counters + place, kInPrompt)); });

  if (!penalise.valid()) {
    for_places([&](int, int place) { out[place] = NAN; });
    return;
  }
  if (!kInPlace) for_places([&](int i, int place) { out[place] = static_cast<float>(held[i]); });
  __syncthreads();

#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < listed; i += lines::kBlock) {
    const uint32_t place = list[i];
    out[place] = penalise(static_cast<float>(in[place]), counters[place] & ~kInPrompt);
  }
}

template <typename T, bool kInPlace>
cudaError_t LaunchWith(const ApplyPenaltiesArgs& args, cudaStream_t stream) {
  const auto slices = [&](int held) { return CeilDiv<int64_t>(args.width, lines::kBlock * held); };
  const bool few = lines::FitsAtOnce(args.rows * slices(kNarrow));
  return Launch(
      few ? ApplyPenaltiesKernel<T, kNarrow, kInPlace> : ApplyPenaltiesKernel<T, kWide, kInPlace>,
      {lines::RowGrid(args.rows, slices(few ? kNarrow : kWide)), dim3(lines::kBlock)}, stream,
      args);
}

}  // namespace

cudaError_t LaunchApplyPenalties(const ApplyPenaltiesArgs& args, cudaStream_t stream) {
  if (args.logits.data == args.out.data) return LaunchWith<float, true>(args, stream);
  return WithFloatType(args.type,
                       [&](auto type) { return LaunchWith<decltype(type), false>(args, stream); });
}

}  // namespace jaxdecode
