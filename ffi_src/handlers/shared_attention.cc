#include "kernels/beams/shared_attention.h"

#include "handlers/call.h"

namespace jaxdecode {
namespace {

cudaError_t SharedAttention(const Call& call) {
  const Buffer query = call.operand("query"), start = call.operand("start");
  const Buffer prompt_keys = call.operand("prompt_keys"), keys = call.operand("keys");
  if (query.core().size() != 5 || prompt_keys.core().size() != 3 || keys.core().size() != 4 ||
      query.element_bytes() != 2 || (query.core()[4] != 64 && query.core()[4] != 128)) {
    throw std::invalid_argument("malformed attention");
  }
  if (query.core_size() == 0) return cudaSuccess;
  const auto size = [](int64_t n) {
    if (n > 1 << 28) throw std::invalid_argument("over 2**28 queries or slots");
    return static_cast<int>(n);
  };
  const auto axis = [&](const Buffer& buffer, int i) { return size(buffer.core()[i]); };
  size(call.rows() * (query.core_size() / query.core()[4]));
  return LaunchSharedAttention(
      {call.rows(), query.float_type(), axis(query, 0), axis(query, 1), axis(query, 2),
       axis(query, 3), axis(query, 4), axis(prompt_keys, 1), axis(keys, 2),
       query.rows<const void>(), prompt_keys.rows<const void>(),
       call.operand("prompt_values").rows<const void>(),
       call.operand("prompt_mask").rows<const uint8_t>(), keys.rows<const void>(),
       call.operand("values").rows<const void>(), start.rows<const int32_t>(),
       start.core_size() > 1, call.result(0).rows<void>()},
      call.stream());
}

const bool registered = Register<SharedAttention>("shared_attention");

}  // namespace
}  // namespace jaxdecode
