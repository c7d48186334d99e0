#include "kernels/apply_penalties.h"

#include "handlers/call.h"
#include "kernels/spread.h"

namespace jaxdecode {
namespace {

cudaError_t ApplyPenalties(const Call& call) {
  const Buffer logits = call.operand("logits"), out = call.result(0);
  const Buffer generated = call.operand("generated"), prompt = call.operand("prompt");
  const int width = static_cast<int>(logits.core_size());

  if (logits.rows<const void>().data != out.rows<void>().data) {
    const SpreadArgs copy = WholeRows(call.rows(), sizeof(float), logits.rows<const void>(), width,
                                      out.rows<void>(), 1);
    if (const cudaError_t status = LaunchSpread(copy, call.stream())) return status;
  }
  return LaunchApplyPenalties(
      {call.rows(), width, out.rows<float>(), generated.rows<const int32_t>(),
       generated.core_size(), prompt.rows<const int32_t>(), prompt ? prompt.core_size() : 0,
       call.operand("repetition").rows<const float>(), call.operand("presence").rows<const float>(),
       call.operand("frequency").rows<const float>(), call.result(1).rows<float>(),
       call.result(2).rows<uint8_t>()},
      call.stream());
}

const bool registered = Register<ApplyPenalties>("apply_penalties");

}  // namespace
}  // namespace jaxdecode
