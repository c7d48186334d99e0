// One pass for the normaliser and one to write, which finds much of the row still in L2.
#include "kernels/sampling/softmax.h"
#include "kernels/selection/scan.cuh"
#include "kernels/selection/team_launch.cuh"

namespace jaxdecode {
namespace {

using namespace selection;

struct Storage {
  TeamStorage team;
  ScanStorage scan;
  SumStorage sums;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) SoftmaxKernel(const SoftmaxArgs args) {
  auto& shared = DynamicShared<Storage>();
  const uint32_t index = team::Index(), width = args.logits.width;
  Scan<T> pass(shared, ViewOf<T>(args.logits, index));
  const float temperature = *args.temperature[index], rate = RateOf(temperature);
  const bool finished = args.finished.value_or(index, false);

  const MaxKey best = team::Reduce(shared.team, pass.Run({true, rate}));
  const float top = ValueOf(best.key);
  const bool valid = IsValid(top, temperature);

  if (finished || !valid || IsGreedy(top, temperature)) {
    const uint32_t token = finished ? *args.eos_id[index]
                           : valid  ? BestId<T>(shared.scan.view, best)
                                    : width;
    const float one = args.log ? 0 : 1, zero = args.log ? -INFINITY : 0;
    WriteRow<T>(shared.scan.view, args.out[index], width, [&](uint32_t id, float) {
      return token >= width ? NAN : id == token ? one : zero;
    });
    return;
  }

  const Masses masses(top, rate, width);
  const float total = masses.ToRatio(RowMass(shared, masses));
  const float inverse = 1 / total, log_total = logf(total), nats = rate / kLog2E;
  WriteRow<T>(shared.scan.view, args.out[index], width, [&](uint32_t, float value) {
    if (!args.log) return masses.Ratio(value) * inverse;
    // Halves, or the difference could overflow where a temperature would bring it back.
    return (value / 2 - top / 2) * (2 * nats) - log_total;
  });
}

}  // namespace

cudaError_t LaunchSoftmax(const SoftmaxArgs& args, int64_t rows, cudaStream_t stream) {
  return WithFloatType(args.logits.type, [&](auto type) {
    return LaunchTeams(SoftmaxKernel<decltype(type)>, sizeof(Storage), rows,
                       {UsefulBlocks(args.logits.width)}, stream, args);
  });
}

}  // namespace jaxdecode
