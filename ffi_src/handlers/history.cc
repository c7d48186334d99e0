#include "kernels/sampling/history.h"

#include "handlers/call.h"

namespace jaxdecode {
namespace {

cudaError_t Remember(const Call& call) {
  const Buffer seen = call.operand("seen"), tallies = call.operand("tallies");
  const Buffer tokens = call.operand("tokens");
  return LaunchRemember(
      {seen.rows<const uint32_t>(), tallies.rows<const uint32_t>(), call.result(0).rows<uint32_t>(),
       tallies ? call.result(1).rows<uint32_t>() : Rows<uint32_t>{},
       static_cast<uint32_t>(seen.core_size()),
       static_cast<uint32_t>(tallies ? tallies.core_size() / 2 : 0), tokens.rows<const int32_t>(),
       static_cast<uint32_t>(tokens.core_size())},
      call.rows(), call.stream());
}

const bool registered = Register<Remember>("remember");

}  // namespace
}  // namespace jaxdecode
