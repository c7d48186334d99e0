// A part's first round. It knows nothing of the other parts, so all that it says is against its own
// top: its totals, and as the row's settings need them, a draw, a list or a rough histogram.
#include "kernels/sampling/fast_draw.cuh"
#include "kernels/selection/search.cuh"
#include "kernels/selection/team_launch.cuh"
#include "kernels/selection/total.cuh"
#include "kernels/split/messages.cuh"

namespace jaxdecode {
namespace {

using namespace split;

// Returns the best, as Scan keys it, and for a ranking the number of allowed tokens.
template <typename T>
JD_INLINE Both<MaxKey, Sum> ScanPart(Storage& shared, const SplitArgs& args, Scan<T>& pass,
                                     const Settings& settings) {
  struct Tables {
    TotalStorage<Normaliser> raw;
    TotalStorage<Moments> values;
  }& tables = shared.UntilFirstVisit<Tables>();
  const float rate = RateOf(settings.temperature);
  const Total raw(shared.team, 0, tables.raw, kLog2E);
  const Total values(shared.team, 1, tables.values, rate);
  const bool draws = !args.tokens, sums = settings.NeedsTotal() || settings.NeedsRowMass();

  Normaliser raw_sums;
  uint32_t allowed = 0;
  const auto observe = [&](Stage stage, const Group& x, float largest) {
    if (stage == Stage::kRaw && draws) raw_sums.Add(x, largest, kLog2E);
    if (stage != Stage::kMasked || !args.ranked) return;
#pragma unroll
    for (const float value : x) allowed += value > -INFINITY;
  };
  const auto finish = [&](int slot, Moments own) {
    if (draws) raw.Record(slot, raw_sums), raw_sums = {};
    if (sums) values.Record(slot, own);
  };
  const auto merge = [&](int warp) {
    if (warp == 1 && draws) raw.MergeInto(shared.raw_total, shared.row());
    if (warp == 2 && sums) values.MergeInto(shared.total, shared.row());
  };
  if (threadIdx.x == 0) shared.raw_total = {}, shared.total = {};
  const MaxKey own = pass.template Run<Moments>({sums, rate}, observe, finish);
  return team::Reduce(shared.team, Both<MaxKey, Sum>{own, {allowed}}, /*alone=*/true, merge);
}

// Draws from the whole part. Its likeliest tokens go first, and their score prunes the rest.
template <typename T>
JD_INLINE void DrawFromPart(Storage& shared, Report& report, const Masses& masses,
                            float temperature) {
  const Range all = AllowedUpTo(masses.top());
  if (shared.noise.mode == Mode::kFast) {
    const Weight mass = masses.FromRatio(shared.total.sum);
    const Winner own = DrawFast<T, /*kPart=*/true>(shared, shared.noise, all.lo, mass, masses,
                                                   temperature, shared.offset);
    return ReportDrawn<T>(report, shared.row(), shared.offset, own);
  }
  Draw draw(shared.noise, masses, temperature);
  Range range{max(all.lo, LowestKey(masses.ValueAt(expf(-kDrawHead)))), all.hi};
#pragma unroll 1
  while (true) {
    Tokens<T>{shared}.VisitBatches(range, [&](const auto& batch) {
      OfferBatch(draw, batch, shared.offset, (1 << batch.kSize) - 1);
    });
    const MaxKey best = team::Reduce(shared.team, draw.best());
    const Key floor = max(all.lo, LowestKey(draw.Hopeless(ValueOf(best.key))));
    if (range.lo <= floor) {
      return ReportDrawn<T>(report, shared.row(), shared.offset, draw.WinnerOf(best));
    }
    draw.Demand(ValueOf(best.key));
    range = {floor, KeyBelow(ValueOf(range.lo))};
  }
}

template <typename T>
JD_INLINE void WriteCells(Storage& shared, uint32_t* cells, const Masses& masses, Grid grid) {
  // Lanes add to copies in different banks, because neighbouring tokens often share a value.
  constexpr int kVectors = kBinCopies / 4;
  static_assert(kCells <= kBins && kCells == kThreads);
  Stream<T> stream(shared.row());
  for (int i = threadIdx.x; i < kCells * kVectors; i += kThreads) shared.copies[i] = {};
  __syncthreads();
  uint32_t* copy = reinterpret_cast<uint32_t*>(shared.copies) + threadIdx.x % kBinCopies;
  const float unit = kWhole / shared.total.sum;
  const auto add = [&](Stage stage, uint32_t, const Group& x, float) {
    if (stage != Stage::kMasked) return;
#pragma unroll
    for (const float value : x) {
      AddShared(copy, grid.Index(value, masses.top()) * kBinCopies * sizeof *copy,
                __float2uint_rn(masses.Ratio(value) * unit));
    }
  };
  stream.Run(add, [](int) {});
  __syncthreads();
  uint32_t sum = 0;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const uint4 four = shared.copies[threadIdx.x * kVectors + (i + threadIdx.x / 2) % kVectors];
    sum += four.x + four.y + four.z + four.w;
  }
  cells[threadIdx.x] = threadIdx.x < kCells - 1 ? sum : 0;
  __syncthreads();
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) SplitOpenKernel(const SplitArgs args) {
  auto& shared = DynamicShared<Storage>();
  Scan<T> pass(shared, ViewOf<T>(args.filter.logits, team::Index()));
  const Message message = BlankMessage(args);
  const auto [best, allowed] = ScanPart(shared, args, pass, Prepare(shared, args));
  const Settings settings(shared.numbers, WholeWidth(args));  // the scan has no room to keep them
  const float top = ValueOf(best.key);
  const uint32_t offset = shared.offset;
  const Reader<T> reader(shared.row());
  Report& report = message.report();

  // The part that holds the row's top is greedy if the row is.
  const bool valid = settings.Valid(top), greedy = valid && settings.Greedy(top);
  if (Warp() == kWarps - 1) {
    const uint32_t best_id = greedy ? BestId<T>(shared.row(), best) : 0;
    const uint32_t id = args.tokens ? *args.tokens[team::Index()] - offset : best_id;
    if (Lane() == 0) {
      report.edge = best.key ? MakeKey(top, best_id + offset) : 0;
      report.count = allowed.weight, report.raw_total = shared.raw_total;
      report.total = shared.total;
      if (args.tokens && id < args.width) report.pick = MakeKey(reader.Value(id), id + offset);
      if (!args.tokens && greedy) report.pick = report.edge, report.raw = reader.Raw(id);
    }
  }
  if (!valid) return;

  const Masses masses = MassesOf(args, settings, top);
  if (const Grid grid(settings.temperature); settings.NeedsRowMass() && grid.Serves(top)) {
    WriteCells<T>(shared, message.cells(), masses, grid);
  }
  if (settings.KeepsAll() && !greedy && !args.tokens) {
    DrawFromPart<T>(shared, report, masses, settings.temperature);
  }
  const bool is_short = settings.top_k <= args.short_k && settings.temperature != 0;
  if (const uint32_t wanted = max(is_short ? settings.top_k : 0, args.ranked)) {
    ForBest(shared, Tokens<T>{shared}, wanted, AllowedUpTo(top),
            [&](const Key* keys, uint32_t count, uint32_t first) {
              for (uint32_t i = threadIdx.x; i < count; i += kThreads) {
                const float value = ValueOf(keys[i]);
                const uint32_t id = IdOf(keys[i]);
                message.list(args)[first + i] = {value, ~(id + offset),
                                                 reader.adjusts() ? reader.Raw(id) : value};
              }
            });
  }
}

}  // namespace

cudaError_t LaunchSplitOpen(const SplitArgs& args, int64_t rows, cudaStream_t stream) {
  return WithFloatType(args.filter.logits.type, [&](auto type) {
    return LaunchTeams(SplitOpenKernel<decltype(type)>, sizeof(Storage), rows, {1}, stream, args);
  });
}

}  // namespace jaxdecode
