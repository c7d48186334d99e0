#include "kernels/constraints/bans.h"

#include "handlers/call.h"

namespace jaxdecode {
namespace {

// The kernels add places and strides in 32 bits.
int Size(int64_t size) {
  if (size < 1 || size > 1 << 30) throw std::invalid_argument("a size is not from 1 to 2**30");
  return static_cast<int>(size);
}

HistoryArgs ReadHistory(const Call& call) {
  const Buffer state = call.operand("state");
  const int64_t slots = state.core_size() - history::kRing;
  if (slots < 2) throw std::invalid_argument("malformed history");
  return {call.rows(), Size(slots), state.rows<const int32_t>()};
}

BanMaskArgs ReadMask(const Call& call) {
  const Buffer out = call.result(0);
  return {ReadHistory(call), Size(out.core_size()), out.rows<uint32_t>()};
}

cudaError_t Append(const Call& call) {
  return LaunchAppend({ReadHistory(call), call.operand("tokens").rows<const int32_t>(),
                       call.operand("moves").rows<const uint8_t>(), call.result(0).rows<int32_t>()},
                      call.stream());
}

cudaError_t NgramMask(const Call& call) { return LaunchNgramMask(ReadMask(call), call.stream()); }

cudaError_t SequenceMask(const Call& call) {
  const Buffer tokens = call.operand("tokens"), keys = call.operand("keys");
  const Buffer starts = call.operand("starts");
  if (tokens.core().size() != 2 || keys.core().size() != 2 || keys.core()[0] != tokens.core()[0] ||
      starts.core_size() != keys.core_size()) {
    throw std::invalid_argument("malformed sequences");
  }
  return LaunchSequenceMask(
      ReadMask(call),
      {Size(keys.core()[0]), Size(keys.core()[1]), Size(tokens.core()[1]),
       tokens.rows<const int32_t>(), keys.rows<const int32_t>(), starts.rows<const int32_t>()},
      call.stream());
}

const bool registered = Register<Append>("history_append") && Register<NgramMask>("ngram_mask") &&
                        Register<SequenceMask>("sequence_mask");

}  // namespace
}  // namespace jaxdecode
