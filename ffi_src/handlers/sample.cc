#include "kernels/sample.h"

#include "handlers/logits.h"

namespace jaxdecode {
namespace {

FilterArgs FilterOf(const Call& call) {
  return {LogitsOf(call), call.operand("temperature").rows<const float>(),
          call.operand("top_p").rows<const float>(), call.operand("min_p").rows<const float>(),
          call.operand("top_k").rows<const int32_t>()};
}

cudaError_t FilterLogits(const Call& call) {
  return LaunchFilterLogits({FilterOf(call), call.result(0).rows<float>()}, call.rows(),
                            call.stream());
}

cudaError_t Sample(const Call& call) {
  const SampleArgs args{FilterOf(call),
                        call.operand("key").rows<const uint32_t>(),
                        call.operand("counter").rows<const uint32_t>(),
                        call.attribute("fine") != 0,
                        call.result(0).rows<int32_t>().data,
                        call.result(1).rows<float>().data,
                        call.result(2).rows<float>().data,
                        call.result(3).rows<bool>().data};
  return LaunchSample(args, call.rows(), call.stream());
}

const bool registered = Register<FilterLogits>("filter_logits") && Register<Sample>("sample");

}  // namespace
}  // namespace jaxdecode
