// The gradient of the scores, in one read of the logits and one write.
//
// With p a kept token's probability, H the entropy and T the temperature, its logit gets
//
//   (d_logprob * ([it is the row's token] - p) - d_entropy * p * (log p + H) + d_mass * p) / T
//
// and any other gets 0. Only a part of a split vocabulary has a d_mass.
//
// The forward pass saved all that this needs, so blocks share nothing: each
// takes a stretch of a row's tiles. A listed row's record becomes a bitmask of that stretch.
#include "kernels/core/lines.cuh"
#include "kernels/scoring/score.h"
#include "kernels/selection/reader.cuh"
#include "kernels/selection/tempering.cuh"

namespace jaxdecode {
namespace {

using namespace selection;
using namespace scoring;

class Gradient {
 public:
  JD_INLINE Gradient(const ScoreBackwardArgs& args, uint32_t row, bool listed) {
    const Scores& scores = args.scores;
    const float temperature = Capped(*args.temperature[row]), log_mass = *scores.log_mass[row];
    const float logprob = *scores.logprob[row], entropy = *scores.entropy[row];
    const float d_entropy = args.d_entropy.value_or(row, 0.0f);
    const float d_mass = args.d_mass.value_or(row, 0.0f);
    float d_logprob = args.d_logprob.value_or(row, 0.0f);
    top_ = *scores.top[row], cut_value_ = *scores.cut_value[row], cut_id_ = *scores.cut_id[row];
    token = *args.tokens[row];
    if (listed || cut_value_ == -INFINITY) cut_value_ = -INFINITY, cut_id_ = -1;
    exists = !isnan(log_mass);
    if (!exists || !(logprob > -INFINITY)) token = ~0u, d_logprob = 0;

    rate_ = RateOf(temperature), inverse_ = 1 / temperature;
    const float best = expf(-log_mass), p = expf(logprob);  // probabilities
    constant_ = -best * (d_logprob - d_mass + d_entropy * (entropy - log_mass));
    slope_ = -best * d_entropy * kLn2;
    of_token =
        (d_logprob * (1 - p) - d_entropy * (p * (logprob + entropy)) + d_mass * p) * inverse_;
  }

  // Turns a group's values into their gradients, as if none were the row's token.
  template <int kRun>
  JD_INLINE void Apply(uint32_t tile, Group& x) const {
    const int32_t last_tie = cut_id_ - static_cast<int32_t>(TokenId<kRun>(tile, 0));
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const bool tie_is_kept = static_cast<int32_t>(Offset<kRun>(i)) <= last_tie;
      const bool kept = (x[i] > cut_value_) | ((x[i] == cut_value_) & tie_is_kept);
      const float log2_ratio = Floored((x[i] - top_) * rate_);
      x[i] = kept ? Exp2(log2_ratio) * fmaf(slope_, log2_ratio, constant_) * inverse_ : 0;
    }
  }

  bool exists;     // if not, the row's gradient is 0
  uint32_t token;  // ~0 unless it is kept
  float of_token;

 private:
  float top_, rate_, inverse_, constant_, slope_, cut_value_;
  int32_t cut_id_;
};

// Stores the lane's group, in vectors if its runs are vectors. `width` is whole runs.
template <int kRun, typename T>
JD_INLINE void StoreGroup(T* row, uint32_t width, uint32_t tile, const Group& x) {
  struct alignas(kRun * sizeof(T)) Run {
    T elements[kRun];
  };
  const uint32_t first = TokenId<kRun>(tile, 0);
  const int32_t left = width - first;
#pragma unroll
  for (int i = 0; i < kGroup; i += kRun) {
    Run run;
    for (int j = 0; j < kRun; ++j) run.elements[j] = static_cast<T>(x[i + j]);
    const int step = Offset<kRun>(i);
    if (step < left) *reinterpret_cast<Run*>(row + first + step) = run;
  }
}

using ListedBits = uint32_t[kWarps * kWarpTiles * kLanes];

// A block's: sets a bit for each recorded token from the tile `first` on.
JD_INLINE void MarkListed(ListedBits& bits, const Replay& replay, uint32_t row, uint32_t first) {
  constexpr uint32_t kWords = sizeof bits / sizeof bits[0];
  for (uint32_t i = threadIdx.x; i < kWords; i += kThreads) bits[i] = 0;
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < replay.size; i += kThreads) {
    const int32_t id = replay.tokens[row][i];
    const uint32_t place = id - first * kTile;
    if (id >= 0 && place / 32 < kWords) atomicOr(bits + place / 32, 1u << place % 32);
  }
  __syncthreads();
}

// `kPlain` promises plain rows, padding included. Runs of one token serve any others.
template <typename T, bool kPlain>
__global__ void __launch_bounds__(kThreads,
                                  kPlain ? kPlainBackwardBlocksPerSm : kBackwardBlocksPerSm)
    ScoreBackwardKernel(const ScoreBackwardArgs args, const uint32_t rows, const uint32_t stretch) {
  constexpr int kRun = kPlain ? Reader<T>::kVectorRun : 1;
  __shared__ ListedBits listed_bits;
  const uint32_t row = lines::GridRow(), width = args.logits.width;
  if (row >= rows) return;
  const uint32_t first = blockIdx.x * stretch,
                 end = min(first + stretch, CeilDiv<uint32_t>(width, kTile));
  const bool listed = args.replay.Lists(row);
  const Gradient gradient(args, row, listed);
  // Padding is written like any token that is not kept, so here it is read and banned.
  RowView view = ViewOf<T>(args.logits, row);
  const uint32_t real = gradient.exists ? view.width : 0;
  view.width = width;
  const Reader<T> reader(view);
  T* out = static_cast<T*>(args.d_logits[row]);
  if (listed && gradient.exists) MarkListed(listed_bits, args.replay, row, first);

#pragma unroll 1
  for (uint32_t tile = first + Warp(); tile < end; tile += kWarps) {
    const uint32_t id = tile * kTile + Lane() * 32;  // the first in the lane's word of bits
    uint32_t allowed = __funnelshift_lc(~0u, 0, real - min(id, real));
    if (listed && allowed) allowed &= listed_bits[(tile - first) * kLanes + Lane()];
    Group x = {};
    if (__any_sync(kAllLanes, allowed)) {
      if (reader.has_mask()) allowed &= reader.MaskWord(tile);
      reader.template LoadAdjusted<kPlain>(tile, x);
      if (__any_sync(kAllLanes, ~allowed)) reader.template Ban<kRun>(allowed, x);
      gradient.Apply<kRun>(tile, x);
    }
    StoreGroup<kRun>(out, width, tile, x);
    if (gradient.token / kTile != tile) continue;
    __syncwarp();
    if (Lane() == 0 && gradient.token < width)
      out[gradient.token] = static_cast<T>(gradient.of_token);
  }
}

}  // namespace

cudaError_t LaunchScoreBackward(const ScoreBackwardArgs& args, int64_t rows, cudaStream_t stream) {
  const int64_t tiles = CeilDiv<int64_t>(args.logits.width, kTile);
  const uint32_t stretch = kWarps * (lines::FitsAtOnce(rows * tiles / kWarps) ? 1 : kWarpTiles);
  const LaunchShape shape{lines::RowGrid(rows, CeilDiv<int64_t>(tiles, stretch)), dim3(kThreads)};
  const auto aligned = [](const auto& rows) {
    return (reinterpret_cast<uintptr_t>(rows.data) | rows.row_bytes) % 16 == 0;
  };
  const bool plain =
      aligned(args.logits.values) && aligned(args.d_logits) && !args.logits.adjusted();
  return WithFloatType(args.logits.type, [&](auto type) {
    using T = decltype(type);
    return Launch(plain ? ScoreBackwardKernel<T, true> : ScoreBackwardKernel<T, false>, shape,
                  stream, args, static_cast<uint32_t>(rows), stretch);
  });
}

}  // namespace jaxdecode
