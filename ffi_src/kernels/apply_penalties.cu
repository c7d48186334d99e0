// A block takes a row. The logits of the history's tokens are set aside, and their places serve as
// counters. The occurrence that finds its counter at zero owns the token, and writes its new logit.
// Counts are integers, so the result does not depend on which occurrence that is.
#include <algorithm>
#include <cmath>

#include "kernels/apply_penalties.h"
#include "kernels/launch.cuh"

namespace jaxdecode {
namespace {

constexpr int kMaxBlock = 1024;
constexpr int kInFlight = 4;
constexpr uint32_t kInPrompt = 1u << 31;  // the bits below count occurrences in `generated`

// Calls `finish(position, token, fetch(position, token))` for this thread's share of the history,
// leaving out padding. Several fetches are in flight before the first is used.
template <typename Fetch, typename Finish>
__device__ void ForHistory(const ApplyPenaltiesArgs& args, Fetch fetch, Finish finish) {
  const int32_t *generated = args.generated[blockIdx.x], *prompt = args.prompt[blockIdx.x];
  const int64_t length = args.generated_length + args.prompt_length;
  for (int64_t base = threadIdx.x; base < length; base += blockDim.x * kInFlight) {
    int32_t tokens[kInFlight] = {};
    decltype(fetch(0, 0)) fetched[kInFlight] = {};
    const auto position = [&](int i) { return base + i * blockDim.x; };
    const auto counts = [&](int i) { return tokens[i] >= 0 && tokens[i] < args.width; };
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t at = position(i), past = at - args.generated_length;
      tokens[i] = at >= length ? -1 : past < 0 ? generated[at] : prompt[past];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (counts(i)) fetched[i] = fetch(position(i), tokens[i]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (counts(i)) finish(position(i), tokens[i], fetched[i]);
    }
  }
}

__device__ bool Finite(float x) { return fabsf(x) < INFINITY; }

__global__ void __launch_bounds__(kMaxBlock) ApplyPenaltiesKernel(const ApplyPenaltiesArgs args) {
  const uint32_t row = blockIdx.x;
  const float repetition = args.repetition.value_or(row, 1.0f);
  const float presence = args.presence.value_or(row, 0.0f);
  const float frequency = args.frequency.value_or(row, 0.0f);
  float *logits = args.logits[row], *saved = args.saved[row];
  uint8_t* owns = args.owns[row];
  auto* counters = reinterpret_cast<uint32_t*>(logits);

  if (!(repetition > 0 && Finite(repetition) && Finite(presence) && Finite(frequency))) {
    for (int i = threadIdx.x; i < args.width; i += blockDim.x) logits[i] = NAN;
    return;
  }

  ForHistory(
      args, [&](int64_t, int token) { return logits[token]; },
      [&](int64_t at, int, float logit) { saved[at] = logit; });
  __syncthreads();
  ForHistory(
      args, [](int64_t, int) { return 0u; },
      [&](int64_t, int token, uint32_t zero) { counters[token] = zero; });
  __syncthreads();
  ForHistory(
      args,
      [&](int64_t at, int token) {
        uint32_t* counter = counters + token;
        return at < args.generated_length ? atomicAdd(counter, 1u) : atomicOr(counter, kInPrompt);
      },
      [&](int64_t at, int, uint32_t before) { owns[at] = before == 0; });
  __syncthreads();

  struct Owned {
    uint32_t counter;  // 0 for any other occurrence
    float logit;
  };
  ForHistory(
      args, [&](int64_t at, int token) { return Owned{owns[at] ? counters[token] : 0, saved[at]}; },
      [&](int64_t, int token, Owned owned) {
        if (owned.counter == 0) return;
        const float x = owned.logit > 0 ? owned.logit / repetition : owned.logit * repetition;
        const uint32_t count = owned.counter & ~kInPrompt;
        logits[token] = count ? x - presence - frequency * static_cast<float>(count) : x;
      });
}

}  // namespace

cudaError_t LaunchApplyPenalties(const ApplyPenaltiesArgs& args, cudaStream_t stream) {
  const int64_t warps = CeilDiv<int64_t>(args.generated_length + args.prompt_length, 32);
  const auto threads = static_cast<unsigned>(std::clamp<int64_t>(warps * 32, 32, kMaxBlock));
  return Launch(ApplyPenaltiesKernel, {dim3(static_cast<unsigned>(args.rows)), dim3(threads)},
                stream, args);
}

}  // namespace jaxdecode
