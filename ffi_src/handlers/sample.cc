#include "kernels/sampling/sample.h"

#include "handlers/logits.h"

namespace jaxdecode {
namespace {

cudaError_t FilterLogits(const Call& call) {
  return LaunchFilterLogits({FilterOf(call), call.result(0).rows<float>()}, call.rows(),
                            call.stream());
}

SampleArgs SampleOf(const Call& call) {
  return {FilterOf(call),
          static_cast<Mode>(call.attribute("mode")),
          call.result(0).rows<int32_t>().data,
          call.result(1).rows<float>().data,
          call.result(2).rows<float>().data,
          call.result(3).rows<bool>().data};
}

cudaError_t Sample(const Call& call) {
  return LaunchSample(SampleOf(call), call.rows(), call.stream());
}

cudaError_t SampleExtras(const Call& call) {
  const SampleExtrasArgs args{SampleOf(call), call.result(4).rows<float>().data,
                              call.result(5).rows<float>().data, RankingOf(call, 6)};
  return LaunchSampleExtras(args, call.rows(), call.stream());
}

const bool registered = Register<FilterLogits>("filter_logits") && Register<Sample>("sample") &&
                        Register<SampleExtras>("sample_extras");

}  // namespace
}  // namespace jaxdecode
