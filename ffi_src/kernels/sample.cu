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

// Offers the keys from `floor` up. Unless their mass is needed, it skips those that cannot win.
template <typename T>
JD_INLINE Draw::Result DrawFrom(Key floor, bool need_mass, Draw draw) {
  const Masses& masses = draw.masses();
  const Key head = LowestKey(masses.ValueAt(expf(-kDrawHead)));
  Range range{max(floor, head), HighestKey(masses.top())};
#pragma unroll 1
  while (true) {
    Tokens<T>{}.Visit(range, [&](Key key, float value) { draw(key, value); });
    const Draw::Result result = team::Reduce(draw.result());
    draw.Beat(result.first);
    if (!need_mass) floor = max(floor, LowestKey(draw.Hopeless()));
    if (range.lo <= floor) return result;
    range = {floor, range.lo - 1};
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
    Draw draw(noise, masses, settings.temperature);
    const Kept kept = Filter<T>(settings, masses, draw);

    Draw::Result result;
    if (kept.how == Kept::kFromFloor) {
      result = DrawFrom<T>(kept.floor, !settings.KeepsAll(), draw);
      if (settings.KeepsAll()) result.second.weight = TotalMass(masses);
    } else if (kept.how == Kept::kByTeam) {
      result = team::Reduce(draw.result());
    } else if (team::Leads()) {
      result = team::BlockReduce(draw.result());
    }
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
  return WithFloatType(logits.type, [&](auto type) {
    return LaunchTeams(SampleKernel<decltype(type)>, sizeof(Shared), rows,
                       UsefulBlocks(logits.width), stream, args);
  });
}

}  // namespace jaxdecode
