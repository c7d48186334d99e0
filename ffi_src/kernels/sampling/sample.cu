// The fused sampler: a team for each row reads it once, filters it and draws.
#include "kernels/sampling/draw.cuh"
#include "kernels/sampling/sample.h"
#include "kernels/selection/filter.cuh"
#include "kernels/selection/team_launch.cuh"

namespace jaxdecode {
namespace {

using namespace selection;

using Drawn = Both<MaxKey, Sum>;  // the best score with its token, and the mass drawn from

// `alone` says that nothing lies ahead of the list, and only the first block is still here.
JD_INLINE Drawn DrawFromList(SearchStorage& shared, const Kept& kept, bool alone, Draw& draw) {
#pragma unroll 1
  for (uint32_t i = kept.first; __any_sync(kAllLanes, i < kept.end); ++i) {
    const Key key = i < kept.end ? kept.keys[i] : 0;
    draw.Offer<1>({IdOf(key)}, {ValueOf(key)}, i < kept.end);
  }
  Drawn drawn = team::Reduce(shared.team, Drawn{draw.best(), kept.own}, alone);
  drawn.second.weight += kept.ahead;
  return drawn;
}

// A bit for each of this thread's slots in which no token can win. Only tiles that are dense with
// tokens from `floor` up are tried.
template <typename T>
JD_INLINE uint32_t Sieve(SearchStorage& shared, Key floor, const Draw& draw) {
  constexpr int kRun = Tokens<T>::kRun;
  const Reader<T> reader(shared.row());
  const Units units(shared.row());
  const auto sample = [&](int slot) {
    const uint32_t tile = min(units.FirstTile(slot), units.tiles - 1);
    return reader.Adjusted(min(TokenId<kRun>(tile, 0), shared.row().width - 1));
  };
  uint32_t dense = 0, losers = 0;
  ForSummaries(units, shared.scan.maxima, [&](int slot, float top, bool real) {
    const bool needed =
        real & (MakeKey(fminf(sample(slot), top), units.FirstTile(slot) * kTile) >= floor);
    dense |= (__popc(__ballot_sync(kAllLanes, needed)) >= kDenseSamples) << slot;
  });
#pragma unroll 1
  for (; dense; dense &= dense - 1) {
    const int slot = __ffs(dense) - 1;
    const float top = shared.scan.maxima[SummaryOf(slot)];
    bool may_win = false;
    units.ForTiles(slot, [&](uint32_t tile, bool) { may_win |= draw.MayWin<kRun>(tile, top); });
    losers |= !may_win << slot;
  }
  return losers;
}

// Draws from the tokens down to `last`. If their `mass` is zero it is added up on the way. If it is
// known, a score to beat rules out most of them unseen. A peaked row gets one from its likeliest
// tokens, which go first. Any other guesses one, and is drawn again if no token reaches it.
template <typename T>
JD_INLINE Drawn DrawFromRow(SearchStorage& shared, Key last, Weight mass, const Masses& masses,
                            Draw& draw) {
  const Range all{last, HighestKey(masses.top())};
  const auto floor_for = [&](float score) { return max(last, LowestKey(draw.Hopeless(score))); };
  const bool flat = masses.ToRatio(mass) > kFlatMass;
  const bool few = shared.row().width <= kFewTokens * kLanes * team::Warps();
  Range range = all;
  float demanded = -INFINITY;
  if (mass && (flat || few)) {
    demanded = draw.LikelyScore(mass), range.lo = floor_for(demanded);
  } else if (mass) {
    range.lo = max(last, LowestKey(masses.ValueAt(expf(-kDrawHead))));
  }
#pragma unroll 1
  while (true) {
    draw.Demand(demanded);
    const uint32_t losers = flat && demanded > -INFINITY ? Sieve<T>(shared, range.lo, draw) : 0;
    Sum weighed;
    const auto offer = [&](const auto& batch) {
      uint32_t wanted = (1 << batch.kSize) - 1;
      if (last != AllowedUpTo(masses.top()).lo || !mass) {
#pragma unroll
        for (int i = 0; i < batch.kSize; ++i) {
          const bool kept = batch.real(i) & (batch.key(i) >= last);
          weighed.weight += masses(kept ? batch.values[i] : -INFINITY);
          if (!kept) wanted &= ~(1 << i);
        }
      }
      draw.Offer(batch.ids, batch.values, wanted);
    };
    Tokens<T>{shared}.VisitBatches(range, offer, losers);
    const Drawn drawn = team::Reduce(shared.team, Drawn{draw.best(), weighed});
    if (!mass) return drawn;

    if (drawn.first.key < LowestKey(demanded)) {
      draw.Restart(), range = all, demanded = -INFINITY;
      continue;
    }
    demanded = ValueOf(drawn.first.key);
    if (range.lo <= floor_for(demanded)) return {drawn.first, {mass}};
    range = {floor_for(demanded), KeyBelow(ValueOf(range.lo))};
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) SampleKernel(const SampleArgs args) {
  auto& shared = DynamicShared<SearchStorage>();
  const uint32_t index = team::Index();
  Scan<T> pass(shared, ViewOf<T>(args.filter.logits, index));
  __shared__ Numbers numbers;
  LoadNumbers(numbers, args.filter, index);
  __shared__ Noise noise;  // in registers it would be spilled around every search
  if (threadIdx.x == 0) {
    noise = {numbers[kKey], Word{numbers[kCounter].x} << 32 | numbers[kCounter].y, args.coarse};
  }

  const Settings early(numbers, args.filter.logits.width);
  const float rate = RateOf(early.temperature);
  const bool summed = early.NeedsTotal() || (early.KeepsAll() && early.temperature != 0);
  Both<MaxKey, Normaliser> scan;
  const auto add = [&](Stage stage, const Group& x, float largest, Normaliser& sum) {
    if (stage == Stage::kRaw) scan.second.Add(x, largest, kLog2E);
    if (stage == Stage::kMasked && summed) sum.Add(x, largest, rate);
  };
  scan.first = pass.Run(add, /*bans=*/summed);
  const Key own_best = scan.first.key;
  scan = team::Reduce(shared.team, scan);
  const float top = ValueOf(scan.first.key);
  const Settings settings(numbers, args.filter.logits.width);  // the scan has no room to keep them

  // Whichever thread holds the result writes it, with no need to read the token again.
  const auto write = [&](uint32_t token, float value, float logprob) {
    const bool valid = !isnan(value);
    if (const Reader<T> reader(shared.row()); valid && reader.adjusts()) value = reader.Raw(token);
    args.token[index] = token;
    args.logprob[index] = logprob;
    args.raw_logprob[index] = (value - scan.second.top) - logf(scan.second.sum);
    args.valid[index] = valid;
  };
  if (!settings.Valid(top)) {
    if (team::Leads() && threadIdx.x == 0) write(0, NAN, NAN);
    return;
  }
  if (settings.Greedy(top)) {
    if (!__any_sync(kAllLanes, own_best == scan.first.key)) return;
    if (const uint32_t token = BestId<T>(shared.row(), scan.first); Lane() == 0)
      write(token, top, 0);
    return;
  }

  const Masses masses(top, rate, shared.row().width);
  Draw draw(noise, masses, settings.temperature);
  const bool may_tie = scan.second.sum >= shared.row().width;
  const Kept kept = Filter<T>(shared, settings, masses, draw, may_tie);
  const bool alone = kept.last > HighestKey(top);
  if (alone && !team::Leads()) return;

  const Drawn drawn = kept.listed ? DrawFromList(shared, kept, alone, draw)
                                  : DrawFromRow<T>(shared, kept.last, kept.ahead, masses, draw);
  if (draw.best().key != drawn.first.key) return;
  const float value = draw.best_value(), log_mass = logf(masses.ToRatio(drawn.second.weight));
  write(IdOf(drawn.first.key), value, (value - top) / settings.temperature - log_mass);
}

}  // namespace

cudaError_t LaunchSample(const SampleArgs& args, int64_t rows, cudaStream_t stream) {
  const Logits& logits = args.filter.logits;
  // With neither top-k nor min-p, a few rows may have most of their tokens to go over again.
  const bool uneven = !args.filter.numbers[kTopK] && !args.filter.numbers[kMinP];
  return WithFloatType(logits.type, [&](auto type) {
    return LaunchTeams(SampleKernel<decltype(type)>, sizeof(SearchStorage), rows,
                       {UsefulBlocks(logits.width), uneven}, stream, args);
  });
}

}  // namespace jaxdecode
