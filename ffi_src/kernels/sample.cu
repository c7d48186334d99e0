// The fused sampler: a team for each row reads it once, filters it and draws.
#include "kernels/draw.cuh"
#include "kernels/filter.cuh"

namespace jaxdecode {
namespace {

using namespace selection;

JD_INLINE Noise NoiseOf(const SampleArgs& args, uint32_t row) {
  const uint32_t* key = args.key[row];
  Noise noise{{key[0], key[1]}, 0, args.fine};
  if (args.counter) noise.counter = Key{args.counter[row][0]} << 32 | args.counter[row][1];
  return noise;
}

using Drawn = Both<MaxKey, Sum>;  // the best score with its token, and the mass drawn from

// The first block's.
JD_INLINE Drawn DrawFromList(const Kept& kept, Draw draw) {
#pragma unroll 1
  for (uint32_t i = kept.first; i < kept.end; ++i) {
    draw.Offer(IdOf(kept.keys[i]), ValueOf(kept.keys[i]));
  }
  return team::BlockReduce(Drawn{draw.best(), {kept.mass}});
}

// Offers the kept tokens of a range of values. Their mass is added up unless it is known.
template <typename T>
JD_INLINE Drawn OfferRange(Range range, const Kept& kept, const Masses& masses, Draw& draw) {
  const Tokens<T> tokens{};
  Sum mass;
  tokens.VisitGroups(range, Ignore{}, [&](uint32_t tile, uint32_t hits, float top) {
    if (kept.mass) hits = draw.Sieve<Tokens<T>::kRun>(tile, hits, top);
    tokens.ForBatches(tile, hits, [&](const Batch& batch) {
      draw.Offer(batch, kept.last);
      if (kept.mass) return;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) mass.weight += batch.real(i) ? masses(batch.values[i]) : 0;
    });
  });
  return team::Reduce(Drawn{draw.best(), mass});
}

// A score to beat rules out most tokens unseen. A peaked row gets one from its likeliest tokens,
// which go first. A flat row guesses one from its mass, and is drawn again if no token reaches it.
template <typename T>
JD_INLINE Drawn DrawFromRow(const Kept& kept, const Masses& masses, const Draw& fresh) {
  const Range all{kept.last, HighestKey(masses.top())};
  Range range = all;
  Draw draw = fresh;
  float guess = -INFINITY;
  if (masses.ToRatio(kept.mass) > kFlatMass) {
    draw.Demand(guess = draw.LikelyScore(kept.mass));
    range.lo = max(all.lo, LowestKey(draw.Hopeless()));
  } else if (kept.mass) {
    range.lo = max(all.lo, LowestKey(masses.ValueAt(expf(-kDrawHead))));
  }
#pragma unroll 1
  while (true) {
    const Drawn drawn = OfferRange<T>(range, kept, masses, draw);
    if (drawn.first.key < LowestKey(guess)) {
      draw = fresh, range = all, guess = -INFINITY;
      continue;
    }
    // Every thread must come to the same floor, so its own scores play no part.
    draw = fresh, draw.Take(drawn.first);
    const Key floor = max(all.lo, LowestKey(draw.Hopeless()));
    if (range.lo <= floor) return {drawn.first, {kept.mass + drawn.second.weight}};
    range = {floor, KeyBelow(ValueOf(range.lo))};
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) SampleKernel(const SampleArgs args) {
  const uint32_t index = team::Index();
  Scan<T> pass(ViewOf<T>(args.filter.logits, index));
  const Settings settings(args.filter, index);

  const float rate = RateOf(settings.temperature);
  const bool summed = settings.NeedsTotal() || (settings.KeepsAll() && settings.temperature != 0);
  Both<MaxKey, Normaliser> scan;
  scan.first = pass.Run([&](Stage stage, const Group& x, float largest, Normaliser& sum) {
    if (stage == Stage::kRaw) scan.second.Add(x, largest, kLog2E);
    if (stage == Stage::kMasked && summed) sum.Add(x, largest, rate);
  });
  const Noise noise = NoiseOf(args, index);  // loaded while the team meets
  scan = team::Reduce(scan);
  const float top = ValueOf(scan.first.key);

  const bool valid = settings.Valid(top), writes = team::Leads() && threadIdx.x == 0;
  uint32_t token = 0;
  float logprob = valid ? 0 : NAN;
  if (valid && settings.Greedy(top)) {
    if (team::Leads() && Warp() == 0) token = BestId<T>(scan.first);
  } else if (valid) {
    const Masses masses(top, rate, ScannedRow().width);
    Kept kept = Filter<T>(settings, masses);
    if (settings.KeepsAll()) kept.mass = TotalMass(masses);
    if (kept.listed && !team::Leads()) return;
    const Draw draw(noise, masses, settings.temperature);
    const Drawn result =
        kept.listed ? DrawFromList(kept, draw) : DrawFromRow<T>(kept, masses, draw);
    if (writes) {
      token = IdOf(result.first.key);
      logprob = (Reader<T>(ScannedRow()).Biased(token) - top) / settings.temperature -
                logf(masses.ToRatio(result.second.weight));
    }
  }

  if (!writes) return;
  args.token[index] = token;
  args.logprob[index] = logprob;
  args.raw_logprob[index] =
      valid ? (Reader<T>(ScannedRow()).Raw(token) - scan.second.top) - logf(scan.second.sum) : NAN;
  args.valid[index] = valid;
}

}  // namespace

cudaError_t LaunchSample(const SampleArgs& args, int64_t rows, cudaStream_t stream) {
  const Logits& logits = args.filter.logits;
  // With neither top-k nor min-p, a few rows may have most of their tokens to go over again.
  const bool uneven = !args.filter.top_k && !args.filter.min_p;
  return WithFloatType(logits.type, [&](auto type) {
    return LaunchTeams(SampleKernel<decltype(type)>, sizeof(Shared), rows,
                       {UsefulBlocks(logits.width), uneven}, stream, args);
  });
}

}  // namespace jaxdecode
