#include "kernels/sampling/sample.h"

#include "handlers/logits.h"

namespace jaxdecode {
namespace {

FilterArgs FilterOf(const Call& call) {
  const auto words = [&](const char* name) { return call.operand(name).rows<const uint32_t>(); };
  return {LogitsOf(call),
          {words("temperature"), words("top_p"), words("min_p"), words("top_k"), words("key"),
           words("counter")}};
}

cudaError_t FilterLogits(const Call& call) {
  return LaunchFilterLogits({FilterOf(call), call.result(0).rows<float>()}, call.rows(),
                            call.stream());
}

cudaError_t Sample(const Call& call) {
  const SampleArgs args{FilterOf(call),
                        call.attribute("fine") ? 0 : ~0u,
                        call.result(0).rows<int32_t>().data,
                        call.result(1).rows<float>().data,
                        call.result(2).rows<float>().data,
                        call.result(3).rows<bool>().data};
  return LaunchSample(args, call.rows(), call.stream());
}

const bool registered = Register<FilterLogits>("filter_logits") && Register<Sample>("sample");

}  // namespace
}  // namespace jaxdecode
