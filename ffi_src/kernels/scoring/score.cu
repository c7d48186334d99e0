// Scores rows that have no filter: a team streams its row into a total, and keeps nothing else.
//
// This is a trainer's usual case, and it runs at the speed of memory. With no summaries and no
// search, more blocks fit on a multiprocessor than the sampler's. That hides each row's ends.
#include "kernels/scoring/results.cuh"
#include "kernels/selection/team_launch.cuh"

namespace jaxdecode {
namespace {

using namespace scoring;

struct Storage {
  TeamStorage team;
  RowView view;
  TotalStorage<Moments> table;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, ForwardBlocksPerSm(sizeof(T)))
    ScoreKernel(const ScoreArgs args) {
  auto& shared = DynamicShared<Storage>();
  const uint32_t row = team::Index();
  const int32_t token = *args.tokens[row];
  const float temperature = TemperatureOf(args.filter, row);
  const RowView view = ViewOf<T>(args.filter.logits, row);
  if (SettleUnread(args, token)) return;

  Stream<T> stream(view);
  team::Start(shared.team);
  if (threadIdx.x == 0) shared.view = view;
  const float rate = RateOf(temperature);
  const Total total(shared.team, 0, shared.table, rate);
  team::Join();
  Moments sums;
  stream.Run(
      [&](Stage stage, uint32_t, const Group& x, float largest) {
        if (stage == Stage::kMasked) sums.Add(x, largest, rate);
      },
      [&](int slot) { total.Record(slot, sums), sums = {}; });
  __syncthreads();
  if (Warp() != 0) return;

  const float value = Reader<T>(shared.view).Value(token);
  const Moments all = total.Merge(shared.view);
  if (!team::Leads()) return;
  const Distribution distribution = Unfiltered<T>(shared.view, all, temperature, shared.table);
  WriteScores(args, distribution.Logprob(MakeKey(value, token)), distribution, distribution.cut, 0);
}

}  // namespace

cudaError_t LaunchScore(const ScoreArgs& args, int64_t rows, cudaStream_t stream) {
  if (args.replay.tokens) {
    const cudaError_t status = LaunchScoreListed(args, rows, stream);
    if (status != cudaSuccess || !args.replay.num_kept) return status;
    ScoreArgs unlisted = args;
    const Rows<const int32_t>& k = args.replay.num_kept;
    unlisted.filter.numbers[kTopK] = {reinterpret_cast<const uint32_t*>(k.data), k.row_bytes,
                                      k.map};
    return LaunchScoreFiltered(unlisted, rows, stream);
  }
  const auto& numbers = args.filter.numbers;
  if (numbers[kTopK] || numbers[kTopP] || numbers[kMinP] || args.ranking.size) {
    return LaunchScoreFiltered(args, rows, stream);
  }
  return WithFloatType(args.filter.logits.type, [&](auto type) {
    return LaunchTeams(ScoreKernel<decltype(type)>, sizeof(Storage), rows,
                       {UsefulBlocks(args.filter.logits.width)}, stream, args);
  });
}

}  // namespace jaxdecode
