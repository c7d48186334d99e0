// A part's later rounds. Each merges the last, and then writes an exact histogram of the range in
// which the cut lies or, once the cut is known, a tally of the kept tokens with a draw from them.
#include "kernels/selection/team_launch.cuh"
#include "kernels/selection/tokens.cuh"
#include "kernels/split/merge.cuh"

namespace jaxdecode {
namespace {

using namespace split;

// In halves, since a 64-bit add to shared memory would be a loop.
JD_INLINE void AddWeight(Weight& sum, Weight weight) {
  if (!weight) return;
  uint32_t* halves = reinterpret_cast<uint32_t*>(&sum);
  const uint32_t before = atomicAdd(halves, static_cast<uint32_t>(weight));
  if (const uint32_t high = (weight + before) >> 32) atomicAdd(halves + 1, high);
}

template <typename T>
JD_INLINE void WriteBins(Storage& shared, const RowView& view, Message message, const Progress& row,
                         const Masses& masses, Levels levels) {
  Stream<T> stream(view);
  shared.bins[threadIdx.x] = 0;
  __syncthreads();

  const bool counts = row.phase == Phase::kCounting;
  const int shift = BinShift(row);
  // A thread's run of tokens in one bin is added at once, or ties would queue on one address.
  int bin = 0;
  Weight run = 0;
  // Floats compare faster than levels. A bound of -0.0 takes in the zeros, so levels decide those.
  const auto value_at = [&](uint32_t level) { return FromOrder(levels.OrderAt(level)); };
  const float floor = value_at(row.floor), lo = value_at(row.lo), hi = value_at(row.hi);
  const float one = masses.ToRatio(1);  // choosing among floats is cheaper than among weights
  Both<Sum, Sum> sums;
  const auto observe = [&](Stage stage, uint32_t tile, const Group& x, float) {
    if (stage != Stage::kMasked) return;
    uint32_t near = 0;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const float ratio = counts ? one : masses.Ratio(x[i]);
      const Weight weight = masses.FromRatio(x[i] > floor ? ratio : 0);
      sums.second.weight += weight;
      if (x[i] > hi) sums.first.weight += weight;
      if (x[i] >= lo && !(x[i] > hi)) near |= 1u << i;
    }
#pragma unroll 1
    for (; near; near &= near - 1) {
      const uint32_t id = TokenId<Reader<T>::kVectorRun>(tile, __ffs(near) - 1);
      const float value = Reader<T>(view).Adjusted(id);
      const uint32_t level = levels(value);
      const Weight weight = counts ? 1 : masses(value);
      if (level > row.hi) sums.first.weight += weight;
      if (level > row.hi || level < row.lo) continue;
      if (const int next = (row.hi - level) >> shift; next != bin) {
        AddWeight(shared.bins[bin], run), bin = next, run = 0;
      }
      run += weight;
    }
  };
  stream.Run(observe, [](int) {});
  AddWeight(shared.bins[bin], run);
  sums = team::Reduce(shared.team, sums);
  message.bins()[threadIdx.x] = shared.bins[threadIdx.x];
  if (threadIdx.x == 0) {
    message.report().sums[0] = sums.first.weight, message.report().sums[1] = sums.second.weight;
  }
}

// The key of the scanned part's `n`-th token with this order. If it has fewer, one below them all.
template <typename T>
JD_INLINE Key NthTie(Storage& shared, uint32_t order, uint32_t n) {
  constexpr int kRun = Reader<T>::kVectorRun;
  const RowView& view = shared.row();
  const Reader<T> reader(view);
  const Units units(view);
  const Key below = Pack(order, ~0u);
  const auto ties_in = [&](uint32_t tile) {
    return reader.Hits(tile, Lane(), Outside(below, below));
  };
  Weight* counts = shared.bins;
  units.ForSlots([&](int slot) {
    uint32_t count = 0;
    units.ForTiles(slot, [&](uint32_t tile, bool) { count += __popc(ties_in(tile)); });
    count = __reduce_add_sync(kAllLanes, count);
    if (Lane() == 0) counts[Units::Index(slot)] = count;
  });
  __syncthreads();

  uint32_t tile = 0;
  for (uint32_t unit = 0; tile < view.tiles && counts[unit] < n; tile += view.unit_tiles) {
    n -= counts[unit++];
  }
#pragma unroll 1
  for (; tile < view.tiles; ++tile) {
    const uint32_t hits = ties_in(tile);
#pragma unroll 1
    for (int run = 0; run < kGroup; run += kRun) {
      uint32_t bits = hits & ((1u << kRun) - 1) << run;
      const uint32_t through = WarpInclusiveSum<uint32_t>(__popc(bits));
      if (const int lane = FirstLane(through >= n); lane >= 0) {
        for (uint32_t i = through - __popc(bits) + 1; i < n && bits; ++i) bits &= bits - 1;
        return Pack(order, __shfl_sync(kAllLanes, TokenId<kRun>(tile, __ffs(bits) - 1), lane));
      }
      n -= __shfl_sync(kAllLanes, through, kLanes - 1);
    }
  }
  return below;
}

template <typename T>
JD_INLINE void WriteTally(Storage& shared, const SplitArgs& args, const RowView& view,
                          Report& report, const Progress& row, const Settings& settings) {
  team::Reduce(shared.team, Scan<T>(shared, view).Run());
  const uint32_t floor = Levels{args.dead_bits}.OrderAt(row.floor);
  Key last = row.ties > row.before ? NthTie<T>(shared, floor, row.ties - row.before)
                                   : Pack(floor + 1, ~0u);
  last = max(last, settings.MinPFloor(row.top));

  const Masses masses = MassesOf(args, settings, row.top);
  const uint32_t offset = shared.offset;
  Draw draw(shared.noise, masses, settings.temperature);
  Tally tally;
  MaxKey complement;
  Tokens<T>{shared}.VisitBatches({last, HighestKey(row.top)}, [&](const auto& batch) {
    uint32_t kept = 0;
#pragma unroll
    for (int i = 0; i < batch.kSize; ++i) {
      if (!batch.real(i) || batch.key(i) < last) continue;
      tally.Add(batch.values[i], masses), kept |= 1 << i;
      complement.Merge({~MakeKey(batch.values[i], batch.ids[i] + offset)});
    }
    if (!args.tokens) OfferBatch(draw, batch, offset, kept);
  });
  tally = team::Reduce(shared.team, tally);
  const auto [best, edge] =
      team::Reduce(shared.team, Both<MaxKey, MaxKey>{draw.best(), complement});
  ReportDrawn<T>(report, shared.row(), offset, draw.WinnerOf(best));
  if (threadIdx.x != 0) return;
  report.edge = edge.key, report.count = tally.count.weight;
  report.sums[0] = tally.mass.weight, report.sums[1] = tally.moment.weight;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) SplitAdvanceKernel(const SplitArgs args) {
  auto& shared = DynamicShared<Storage>();
  FetchMessages(args);
  const Message message = BlankMessage(args);
  const RowView view = ViewOf<T>(args.filter.logits, team::Index());
  const Settings settings = Prepare(shared, args);
  Progress row = Merger(shared, args, settings).Run();
  if (row.phase == Phase::kReady && args.may_tally) row.phase = Phase::kTallying;
  if (threadIdx.x == 0) message.header().progress = row;
  __syncthreads();
  if (row.phase == Phase::kTallying) {
    WriteTally<T>(shared, args, view, message.report(), row, settings);
  } else if (row.phase < Phase::kReady && args.words * sizeof(uint32_t) > sizeof(Header)) {
    WriteBins<T>(shared, view, message, row, MassesOf(args, settings, row.top), {args.dead_bits});
  }
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    SplitSettleKernel(const SplitSettleArgs args) {
  auto& shared = DynamicShared<Storage>();
  FetchMessages(args);
  const Settings settings = Prepare(shared, args);
  const Progress row = Merger(shared, args, settings).Run();
  if (threadIdx.x != 0) return;
  const uint32_t i = team::Index();
  const Distribution distribution{row.cut, row.top, settings.temperature, row.log_mass};
  const bool valid = distribution.valid();
  args.pending[i] = row.phase != Phase::kDone, args.valid[i] = valid;
  args.token[i] = valid ? IdOf(row.pick) : 0, args.value[i] = ValueOf(row.pick);
  args.logprob[i] = distribution.Logprob(row.pick);
  args.raw_logprob[i] = valid ? LogprobOf(row.raw, row.raw_top, 1, row.raw_log_mass) : NAN;
  args.entropy[i] = row.entropy, args.count[i] = row.count;
  args.cut_value[i] = ValueOf(row.cut), args.cut_id[i] = min(IdOf(row.cut), uint32_t{INT32_MAX});
  args.top[i] = row.top, args.log_mass[i] = row.log_mass;
  args.raw_top[i] = row.raw_top, args.raw_log_mass[i] = row.raw_log_mass;
}

}  // namespace

cudaError_t LaunchSplitAdvance(const SplitArgs& args, int64_t rows, cudaStream_t stream) {
  return WithFloatType(args.filter.logits.type, [&](auto type) {
    return LaunchTeams(SplitAdvanceKernel<decltype(type)>, sizeof(Storage), rows, {1}, stream,
                       args);
  });
}

cudaError_t LaunchSplitSettle(const SplitSettleArgs& args, int64_t rows, cudaStream_t stream) {
  return LaunchTeams(SplitSettleKernel, sizeof(Storage), rows, {1}, stream, args);
}

}  // namespace jaxdecode
