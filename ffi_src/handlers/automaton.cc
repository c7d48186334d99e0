#include "kernels/constraints/automaton.h"

#include "handlers/call.h"
#include "kernels/constraints/layout.h"

namespace jaxdecode {
namespace {

AutomatonArgs ReadAutomaton(const Call& call) {
  const Buffer state = call.operand("state"), entries = call.operand("entries");
  const Buffer tables = call.operand("tables"), vocabulary = call.operand("vocabulary");
  if (state.core_size() < automaton::row::kEnd || tables.core().size() != 2 ||
      !tables.core_size() || !entries.core_size() || !vocabulary.core_size()) {
    throw std::invalid_argument("malformed automaton");
  }
  return {call.rows(),
          static_cast<int>(state.core_size()),
          static_cast<int>(entries.core_size()),
          static_cast<int>(tables.core()[0]),
          static_cast<int>(tables.core()[1]),
          static_cast<int>(vocabulary.core_size()),
          state.rows<const int32_t>(),
          entries.rows<const int32_t>(),
          tables.rows<const int32_t>(),
          vocabulary.rows<const int32_t>()};
}

cudaError_t AutomatonMask(const Call& call) {
  const Buffer stops = call.operand("stops"), out = call.result(0);
  return LaunchAutomatonMask({ReadAutomaton(call), static_cast<int>(out.core_size()),
                              stops ? static_cast<int>(stops.core_size()) : 0,
                              stops.rows<const int32_t>(), out.rows<uint32_t>()},
                             call.stream());
}

cudaError_t AutomatonAdvance(const Call& call) {
  return LaunchAutomatonAdvance({ReadAutomaton(call), call.operand("tokens").rows<const int32_t>(),
                                 call.result(0).rows<int32_t>()},
                                call.stream());
}

const bool registered =
    Register<AutomatonMask>("automaton_mask") && Register<AutomatonAdvance>("automaton_advance");

}  // namespace
}  // namespace jaxdecode
