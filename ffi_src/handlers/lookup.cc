#include "kernels/drafts/lookup.h"

#include "handlers/call.h"

namespace jaxdecode {
namespace {

cudaError_t Lookup(const Call& call) {
  const Buffer prompt = call.operand("prompt"), generated = call.operand("generated");
  const Buffer corpus = call.operand("corpus"), drafts = call.result(0);
  const auto size = [](const Buffer& buffer) {
    // The kernel counts places through all four in 32 bits.
    if (buffer && buffer.core_size() > 1 << 28) throw std::invalid_argument("over 2**28 tokens");
    return buffer ? static_cast<int>(buffer.core_size()) : 0;
  };
  return LaunchLookup(
      {call.rows(), prompt.rows<const int32_t>(), size(prompt), generated.rows<const int32_t>(),
       size(generated), call.operand("length").rows<const int32_t>(), corpus.rows<const int32_t>(),
       size(corpus), static_cast<int>(call.attribute("max_match")), size(drafts),
       drafts.rows<int32_t>()},
      call.stream());
}

const bool registered = Register<Lookup>("lookup");

}  // namespace
}  // namespace jaxdecode
