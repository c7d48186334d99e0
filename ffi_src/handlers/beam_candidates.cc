#include "kernels/beams/beam_candidates.h"

#include "handlers/logits.h"

namespace jaxdecode {
namespace {

cudaError_t BeamCandidates(const Call& call) {
  const Buffer scores = call.operand("scores");
  const BeamCandidatesArgs args{LogitsOf(call),
                                static_cast<uint32_t>(call.operand("logits").core()[0]),
                                scores.rows<const float>(),
                                PerBeam(scores),
                                call.operand("diversity_rate").rows<const float>(),
                                call.attribute("normalize") != 0,
                                static_cast<uint32_t>(call.attribute("count")),
                                call.result(0).rows<float>(),
                                call.result(1).rows<int32_t>(),
                                call.result(2).rows<int32_t>(),
                                call.result(3).rows<void>(),
                                call.result(4).rows<void>(),
                                call.result(5).rows<void>()};
  return LaunchBeamCandidates(args, call.rows(), call.stream());
}

const bool registered = Register<BeamCandidates>("beam_candidates");

}  // namespace
}  // namespace jaxdecode
