// Two stages: a team for each beam lists its best continuations, and a team for each entry merges
// the lists.
//
// With wide beams, listing `count` for every beam would be nearly all waste. Each beam then lists
// only a few. The merge of those gives a bound, a second round adds what lies above the bound from
// the beams whose whole list did, and a second merge runs if there was any.
#include <algorithm>

#include "kernels/beams/beam_candidates.h"
#include "kernels/selection/search.cuh"
#include "kernels/selection/team_launch.cuh"

namespace jaxdecode {
namespace {

using namespace selection;

struct MergeState {
  Key bound;       // the last candidate that the first merge found, or the lowest key if too few
  uint32_t extra;  // keys that the second round put after the lists
};

struct Round : BeamCandidatesArgs {
  uint32_t listed;  // keys in each beam's list, padded with zeros
  bool second;

  JD_INLINE Key* lists(uint32_t entry) const { return static_cast<Key*>(keys[entry]); }
  JD_INLINE float2* normaliser(uint32_t entry) const {
    return static_cast<float2*>(normalisers[entry]);
  }
  JD_INLINE MergeState& state(uint32_t entry) const {
    return *static_cast<MergeState*>(merge[entry]);
  }
  JD_INLINE float running(uint32_t entry, uint32_t beam) const {
    return scores[entry][beam * scores_per_beam];
  }
};

// From a logit to its candidate's score, plus the beam's diversity term.
struct Score {
  float running, diversity;
  float2 normaliser;  // the best logit, and the log of the sum against it

  JD_INLINE float operator()(float logit) const {
    return (running + ((logit - normaliser.x) - normaliser.y)) + diversity;
  }
};

// A beam's keys hold the token as their id, and an entry's hold parent * width + token.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) ListKernel(const Round args) {
  auto& shared = DynamicShared<SearchStorage>();
  ReleaseNextKernel();
  const uint32_t entry = team::Index() / args.beams, beam = team::Index() % args.beams;
  const uint32_t width = args.logits.width, offset = beam * width;
  Key* list = args.lists(entry) + beam * args.listed;
  const auto pad_list = [&](uint32_t from) {
    if (!team::Leads() || args.second) return;
    for (uint32_t i = from + threadIdx.x; i < args.listed; i += kThreads) list[i] = 0;
  };

  if (args.second && list[args.listed - 1] <= args.state(entry).bound) return;
  Scan<T> pass(shared, ViewOf<T>(args.logits, entry, beam));
  const float rate = args.diversity_rate.value_or(entry, 0.0f);
  Score score{args.running(entry, beam), __fmul_rn(rate, beam), {0, 0}};
  if (!isfinite(score.running) || !isfinite(rate)) return pad_list(0);

  float unmasked = -INFINITY;
  const MaxKey best = pass.Run({args.normalize, kLog2E, Stage::kAdjusted},
                               [&](Stage stage, const Group&, float largest) {
                                 if (stage == Stage::kAdjusted)
                                   unmasked = MaxOrNan(unmasked, largest);
                               });
  const auto tops = team::Reduce(shared.team, Both<MaxKey, MaxKey>{best, {HighestKey(unmasked)}});
  unmasked = ValueOf(tops.second.key);
  if (args.normalize ? !isfinite(unmasked) : isnan(unmasked)) return pad_list(0);

  if (args.normalize) {
    const Masses masses(unmasked, kLog2E, width);
    score.normaliser = {unmasked, logf(masses.ToRatio(RowMass(shared, masses)))};
  }
  if (team::Leads() && threadIdx.x == 0) args.normaliser(entry)[beam] = score.normaliser;
  const float top = score(ValueOf(tops.first.key));
  if (!(top > -INFINITY) || !isfinite(score.diversity)) return pad_list(0);

  Range range = AllowedUpTo(top);
  if (args.second) range.lo = LowestKey(ValueOf(args.state(entry).bound));
  const uint32_t wanted = args.second ? min(args.count, width) : args.listed;
  const Tokens<T, Score> tokens{shared, score};
  pad_list(
      ForBest(shared, tokens, wanted, range, [&](const Key* keys, uint32_t count, uint32_t first) {
        for (uint32_t i = threadIdx.x; i < count; i += kThreads) {
          if (!args.second) {
            list[first + i] = keys[i] - offset;
          } else if (first + i >= args.listed) {
            const uint32_t slot = args.beams * args.listed + atomicAdd(&args.state(entry).extra, 1);
            args.lists(entry)[slot] = keys[i] - offset;
          }
        }
      }));
}

// An entry's listed keys, as a source for the searches.
struct Listed {
  const Key* keys;
  uint32_t count, tokens;

  JD_INLINE uint32_t size() const { return count; }
  JD_INLINE uint32_t last_id() const { return tokens - 1; }
  JD_INLINE Listed bounds() const { return *this; }

  template <typename Visitor>
  JD_INLINE void Visit(Range range, Visitor visit) const {
    const uint32_t threads = team::Warps() * kLanes;
    for (uint32_t i = team::WarpIndex() * kLanes + Lane(); i < count;
         i += kMergedKeysInFlight * threads) {
      Key loaded[kMergedKeysInFlight];
#pragma unroll
      for (int j = 0; j < kMergedKeysInFlight; ++j) {
        loaded[j] = i + j * threads < count ? keys[i + j * threads] : 0;
      }
#pragma unroll
      for (const Key key : loaded) {
        if (range.Holds(key)) visit(key, ValueOf(key));
      }
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) MergeKernel(const Round args) {
  auto& shared = DynamicShared<SearchStorage>();
  const uint32_t entry = team::Index(), width = args.logits.width;
  MergeState& state = args.state(entry);
  AwaitPreviousKernel();
  const uint32_t extra = args.second ? state.extra : 0;
  if (args.second && extra == 0) return;

  team::Start(shared.team);
  team::Join();
  const Listed source{args.lists(entry), args.beams * args.listed + extra, args.beams * width};
  Range range = AllowedUpTo(INFINITY);
  if (args.second) range.lo = state.bound;
  if (source.size() > kDirectSort) {  // the histograms need to know the best score
    MaxKey best{range.lo};
    for (uint32_t beam = threadIdx.x; beam < args.beams; beam += kThreads) {
      best.Merge({source.keys[beam * args.listed]});
    }
    range.hi = team::Reduce(shared.team, best, /*alone=*/true).key;
  }

  const auto write = [&](uint32_t rank, float score, uint32_t parent, uint32_t token) {
    args.score[entry][rank] = score;
    args.parent[entry][rank] = parent;
    args.token[entry][rank] = token;
  };
  const uint32_t found = ForBest(
      shared, source, args.count, range, [&](const Key* keys, uint32_t count, uint32_t first) {
        for (uint32_t i = threadIdx.x; i < count; i += kThreads) {
          const uint32_t parent = IdOf(keys[i]) / width, token = IdOf(keys[i]) % width;
          float score = ValueOf(keys[i]);
          if (args.diversity_rate) {
            const Score plain{args.running(entry, parent), 0, args.normaliser(entry)[parent]};
            score = plain(Reader<T>(ViewOf<T>(args.logits, entry, parent)).Adjusted(token));
          }
          write(first + i, score, parent, token);
          if (!args.second && first + i == args.count - 1) state = {keys[i], 0};
        }
      });

  if (!team::Leads()) return;
  for (uint32_t i = found + threadIdx.x; i < args.count; i += kThreads) write(i, -INFINITY, 0, 0);
  if (!args.second && found < args.count && threadIdx.x == 0) state = {range.lo, 0};
}

template <typename T>
cudaError_t LaunchRound(const Round& round, int64_t entries, cudaStream_t stream) {
  const cudaError_t status =
      LaunchTeams(ListKernel<T>, sizeof(SearchStorage), entries * round.beams,
                  {UsefulBlocks(round.logits.width)}, stream, round);
  if (status != cudaSuccess) return status;
  const int64_t blocks = CeilDiv<int64_t>(round.beams * round.listed, kMergedKeysPerBlock);
  return LaunchTeams(MergeKernel<T>, sizeof(SearchStorage), entries,
                     {blocks, false, /*awaits=*/true}, stream, round);
}

}  // namespace

cudaError_t LaunchBeamCandidates(const BeamCandidatesArgs& args, int64_t entries,
                                 cudaStream_t stream) {
  const uint32_t most = std::min<uint32_t>(args.count, args.logits.width);
  const uint32_t few =
      std::max<uint32_t>(kMinBeamList, kBeamListFactor * CeilDiv(args.count, args.beams));
  const bool wide = int64_t{args.beams} * most > kMaxMergedKeys && few < most;
  return WithFloatType(args.logits.type, [&](auto type) {
    using T = decltype(type);
    const auto launch = args.logits.edited() ? LaunchRound<Edited<T>> : LaunchRound<T>;
    const cudaError_t status = launch({args, wide ? few : most, false}, entries, stream);
    if (status != cudaSuccess || !wide) return status;
    return launch({args, few, true}, entries, stream);
  });
}

}  // namespace jaxdecode
