// Scores rows that have a filter or a ranking.
//
// A team finds its row's cut as the sampler does, visits the kept tokens to add them up, and lists
// the best of them. A row whose settings turn out to keep all takes its total, as in score.cu.
#include "kernels/scoring/results.cuh"
#include "kernels/selection/filter.cuh"
#include "kernels/selection/team_launch.cuh"

namespace jaxdecode {
namespace {

using namespace scoring;

struct Storage : SearchStorage {
  Numbers numbers;
  Moments total;
};
static_assert(sizeof(Storage) <= kMaxSharedBytes);

// Returns the team's best, as Scan keys it. A row that needs its total then has that in `shared`,
// and if it `counts`, the number of its allowed tokens comes second.
template <typename T>
JD_INLINE Both<MaxKey, Sum> ScanWithTotal(Storage& shared, Scan<T>& pass, const Settings& settings,
                                          bool counts) {
  const float rate = RateOf(settings.temperature);
  const bool needs_total = settings.NeedsTotal();
  const Total total(shared.team, 0, shared.UntilFirstVisit<TotalStorage<Moments>>(), rate);
  uint32_t allowed = 0;
  const auto observe = [&](Stage stage, const Group& x, float) {
    if (stage != Stage::kMasked || !needs_total || !counts) return;
#pragma unroll
    for (const float value : x) allowed += value > -INFINITY;
  };
  const auto finish = [&](int slot, Moments sums) {
    if (needs_total) total.Record(slot, sums);
  };
  const Summing summing{needs_total || settings.NeedsRowMass(), rate};
  const MaxKey own = pass.template Run<Moments>(summing, observe, finish);
  return team::Reduce(shared.team, Both<MaxKey, Sum>{own, {allowed}}, /*alone=*/false,
                      [&](int warp) {
                        if (warp == 1 && needs_total) total.MergeInto(shared.total, shared.row());
                      });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    ScoreFilteredKernel(const ScoreArgs args) {
  auto& shared = DynamicShared<Storage>();
  const uint32_t row = team::Index();
  if (args.replay.Lists(row) || SettleUnread(args, *args.tokens[row])) return;
  Scan<T> pass(shared, ViewOf<T>(args.filter.logits, row));
  LoadNumbers(shared.numbers, args.filter, row);
  const auto [best, allowed] = ScanWithTotal(
      shared, pass, Settings(shared.numbers, args.filter.logits.width), args.ranking.size != 0);
  const Settings settings(shared.numbers, args.filter.logits.width);  // as in SampleRow
  const float top = ValueOf(best.key);
  const Tokens<T> tokens{shared};
  const auto token_key = [&] {
    const uint32_t token = *args.tokens[row];
    return MakeKey(Reader<T>(shared.row()).Value(token), token);
  };

  Distribution distribution;
  Key cut = distribution.cut;  // the filter's, below which replay may keep the token too
  uint32_t num_kept = 0;
  if (settings.Valid(top) && settings.Greedy(top)) {
    cut = MakeKey(top, BestId<T>(shared.row(), best)), num_kept = 1;
    distribution = Distribution::Greedy(cut);
  } else if (settings.Valid(top) && settings.KeepsAll()) {
    cut = AllowedUpTo(top).lo, num_kept = allowed.weight;
    distribution = Distribution::Of(shared.total, settings.temperature, cut);
  } else if (settings.Valid(top)) {
    const Masses masses(top, RateOf(settings.temperature), shared.row().width);
    cut = FindCut<T>(shared, settings, masses);
    Tally tally = TallyOf(shared.team, tokens, cut, masses);
    const Key key = args.replay.tokens ? token_key() : cut;
    const bool added = key < cut && AllowedUpTo(top).Holds(key);
    if (added) tally.Add(ValueOf(key), masses);
    distribution =
        Distribution::Of(tally.ToMoments(masses), settings.temperature, added ? key : cut);
    num_kept = tally.count.weight;
  }
  if (team::Leads())
    WriteScores(args, distribution.Logprob(token_key()), distribution, cut, num_kept);
  if (!args.ranking.size) return;

  const RankingWriter writer(args.ranking, row, distribution);
  uint32_t found =
      num_kept ? ForBest(shared, tokens, args.ranking.size, {cut, HighestKey(top)}, writer) : 0;
  if (!team::Leads()) return;
  if (distribution.cut < cut && found < args.ranking.size) {
    if (threadIdx.x == 0) writer.Write(found, distribution.cut);
    ++found;
  }
  writer.PadFrom(found);
}

}  // namespace

cudaError_t LaunchScoreFiltered(const ScoreArgs& args, int64_t rows, cudaStream_t stream) {
  return WithFloatType(args.filter.logits.type, [&](auto type) {
    return LaunchTeams(ScoreFilteredKernel<decltype(type)>, sizeof(Storage), rows,
                       {UsefulBlocks(args.filter.logits.width)}, stream, args);
  });
}

}  // namespace jaxdecode
