// Scores the listed rows of a replay. A team reads only the recorded tokens and the row's own: once
// for their top, once to add them up, and again for a ranking.
#include "kernels/scoring/results.cuh"
#include "kernels/selection/search.cuh"
#include "kernels/selection/team_launch.cuh"

namespace jaxdecode {
namespace {

using namespace scoring;

// A row's recorded tokens and its own, as a source.
template <typename T>
struct Recorded {
  RowView view;
  const int32_t* ids;
  uint32_t count, token;

  JD_INLINE uint32_t size() const { return count + 1; }
  JD_INLINE uint32_t last_id() const { return view.width - 1; }
  JD_INLINE Recorded bounds() const { return *this; }
  JD_INLINE Key KeyOf(uint32_t id) const { return MakeKey(Reader<T>(view).Value(id), id); }

  template <typename Visitor>
  JD_INLINE void Visit(Range range, Visitor visit) const {
#pragma unroll 1
    for (uint32_t i = team::WarpIndex() * kLanes + Lane(); i <= count;
         i += team::Warps() * kLanes) {
      const uint32_t id = i < count ? ids[i] : token;
      if (i < count && id == token) continue;
      if (const Key key = KeyOf(id); range.Holds(key)) visit(key, ValueOf(key));
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) ScoreListedKernel(const ScoreArgs args) {
  auto& shared = DynamicShared<SearchStorage>();
  const uint32_t row = team::Index(), token = *args.tokens[row];
  if (!args.replay.Lists(row) || SettleUnread(args, token)) return;
  team::Start(shared.team);
  const Recorded<T> tokens{ViewOf<T>(args.filter.logits, row), args.replay.tokens[row],
                           static_cast<uint32_t>(args.replay.size), token};
  const float temperature = TemperatureOf(args.filter, row);
  team::Join();

  MaxKey best{LowestKey(-INFINITY)};
  tokens.Visit(AllowedUpTo(NAN), [&](Key key, float) { best.Merge({key}); });
  best = team::Reduce(shared.team, best);
  const float top = ValueOf(best.key);

  Distribution distribution;
  uint32_t num_kept = 0;
  if (IsValid(top, temperature) && IsGreedy(top, temperature)) {
    distribution = Distribution::Greedy(best.key), num_kept = 1;
  } else if (IsValid(top, temperature)) {
    const Masses masses(top, RateOf(temperature), tokens.view.width);
    const Key all = AllowedUpTo(top).lo;
    const Tally tally = TallyOf(shared.team, tokens, all, masses);
    distribution = Distribution::Of(tally.ToMoments(masses), temperature, all);
    num_kept = tally.count.weight;
  }
  if (team::Leads()) {
    const float logprob = distribution.Logprob(tokens.KeyOf(token));
    WriteScores(args, logprob, distribution, HighestKey(INFINITY), num_kept);  // the cut keeps none
  }
  if (!args.ranking.size) return;

  const RankingWriter writer(args.ranking, row, distribution);
  const uint32_t found =
      num_kept ? ForBest(shared, tokens, args.ranking.size, distribution.kept(), writer) : 0;
  if (team::Leads()) writer.PadFrom(found);
}

}  // namespace

cudaError_t LaunchScoreListed(const ScoreArgs& args, int64_t rows, cudaStream_t stream) {
  const RowWork work{CeilDiv<int64_t>(args.replay.size, kListedPerBlock)};
  return WithFloatType(args.filter.logits.type, [&](auto type) {
    return LaunchTeams(ScoreListedKernel<decltype(type)>, sizeof(SearchStorage), rows, work, stream,
                       args);
  });
}

}  // namespace jaxdecode
