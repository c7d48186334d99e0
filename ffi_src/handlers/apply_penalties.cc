#include "kernels/sampling/apply_penalties.h"

#include "handlers/logits.h"

namespace jaxdecode {
namespace {

cudaError_t ApplyPenalties(const Call& call) {
  const Buffer logits = call.operand("logits");
  const Buffer generated = call.operand("generated"), prompt = call.operand("prompt");
  return LaunchApplyPenalties(
      {call.rows(), static_cast<int>(logits.core_size()), logits.float_type(),
       logits.rows<const void>(), generated.rows<const int32_t>(), generated.core_size(),
       prompt.rows<const int32_t>(), prompt ? prompt.core_size() : 0, PenaltiesOf(call),
       call.result(0).rows<float>()},
      call.stream());
}

// Python declares the first in place, which 16-bit logits cannot be.
const bool registered = Register<ApplyPenalties>("apply_penalties") &&
                        Register<ApplyPenalties>("apply_penalties_widening");

}  // namespace
}  // namespace jaxdecode
