#include "kernels/sampling/apply_bitmask.h"

#include <algorithm>

#include "handlers/call.h"

namespace jaxdecode {
namespace {

cudaError_t ApplyBitmask(const Call& call) {
  const Buffer logits = call.operand("logits"), bitmask = call.operand("bitmask");
  const int width = static_cast<int>(logits.core_size());
  const int words = static_cast<int>(std::min<int64_t>(bitmask.core_size(), (width + 31) / 32));
  return LaunchApplyBitmask(
      {call.rows(), width, words, logits.float_type(), logits.rows<const void>(),
       bitmask.rows<const uint32_t>(), call.operand("selected").rows<const uint8_t>(),
       call.result(0).rows<void>()},
      call.stream());
}

const bool registered = Register<ApplyBitmask>("apply_bitmask");

}  // namespace
}  // namespace jaxdecode
