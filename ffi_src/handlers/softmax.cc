#include "kernels/sampling/softmax.h"

#include "handlers/logits.h"

namespace jaxdecode {
namespace {

cudaError_t Softmax(const Call& call) {
  const SoftmaxArgs args{LogitsOf(call),
                         call.operand("temperature").rows<const float>(),
                         call.operand("finished").rows<const bool>(),
                         call.operand("eos_id").rows<const int32_t>(),
                         call.attribute("log") != 0,
                         call.result(0).rows<float>()};
  return LaunchSoftmax(args, call.rows(), call.stream());
}

const bool registered = Register<Softmax>("softmax");

}  // namespace
}  // namespace jaxdecode
