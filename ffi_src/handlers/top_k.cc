#include "kernels/sampling/top_k.h"

#include "handlers/logits.h"

namespace jaxdecode {
namespace {

cudaError_t TopK(const Call& call) {
  const TopKArgs args{LogitsOf(call, "x"), static_cast<uint32_t>(call.attribute("k")),
                      call.result(0).rows<void>(), call.result(1).rows<int32_t>()};
  return LaunchTopK(args, call.rows(), call.stream());
}

const bool registered = Register<TopK>("top_k");

}  // namespace
}  // namespace jaxdecode
