#include "kernels/scoring/score.h"

#include "handlers/logits.h"

namespace jaxdecode {
namespace {

Replay ReplayOf(const Call& call) {
  const Buffer tokens = call.operand("kept_tokens");
  return {tokens.rows<const int32_t>(), static_cast<int32_t>(tokens.core_size()),
          call.operand("num_kept").rows<const int32_t>()};
}

cudaError_t Score(const Call& call) {
  const auto floats = [&](size_t index) { return call.result(index).rows<float>(); };
  const Ranking ranking = RankingOf(call, 6);
  const ScoreArgs args{
      FilterOf(call),
      call.operand("tokens").rows<const int32_t>(),
      ReplayOf(call),
      {floats(0), floats(1), floats(2), floats(3), floats(4), call.result(5).rows<int32_t>()},
      ranking,
      ranking.size ? call.result(8).rows<int32_t>().data : nullptr};
  return LaunchScore(args, call.rows(), call.stream());
}

cudaError_t ScoreBackward(const Call& call) {
  const auto floats = [&](const char* name) { return call.operand(name).rows<float>(); };
  const ScoreBackwardArgs args{
      LogitsOf(call),
      call.operand("temperature").rows<const float>(),
      call.operand("tokens").rows<const int32_t>(),
      ReplayOf(call),
      {floats("logprob"), floats("entropy"), floats("top"), floats("log_mass"), floats("cut_value"),
       call.operand("cut_id").rows<int32_t>()},
      call.operand("d_logprob").rows<const float>(),
      call.operand("d_entropy").rows<const float>(),
      call.operand("d_mass").rows<const float>(),
      call.result(0).rows<void>()};
  return LaunchScoreBackward(args, call.rows(), call.stream());
}

const bool registered = Register<Score>("score") && Register<ScoreBackward>("score_backward");

}  // namespace
}  // namespace jaxdecode
