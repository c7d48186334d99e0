#include "kernels/copies/masks.h"

#include "handlers/call.h"

namespace jaxdecode {
namespace {

cudaError_t AttentionMask(const Call& call) {
  const Buffer out = call.result(0);
  return LaunchAttentionMask(
      {call.rows(), out.core_size(), call.operand("tokens").rows<const int32_t>(),
       call.operand("pad_id").rows<const int32_t>(), out.rows<uint8_t>()},
      call.stream());
}

cudaError_t TokenMask(const Call& call) {
  const Buffer out = call.result(0);
  return LaunchTokenMask(
      {call.rows(), out.core_size(), call.attribute("window"), call.attribute("pad_left") != 0,
       call.operand("lengths").rows<const int32_t>(), out.rows<uint8_t>()},
      call.stream());
}

const bool registered =
    Register<AttentionMask>("attention_mask") && Register<TokenMask>("token_mask");

}  // namespace
}  // namespace jaxdecode
