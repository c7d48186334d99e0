// The operands that every selection kernel reads its logits through.
#pragma once

#include "handlers/call.h"
#include "kernels/selection/logits.h"

namespace jaxdecode {

// How far apart the beams' parts of an operand lie. Its first core axis is the beams, or 1.
inline int32_t PerBeam(const Buffer& buffer) {
  return buffer && buffer.core().size() > 0 && buffer.core()[0] > 1
             ? buffer.core_size() / buffer.core()[0]
             : 0;
}

inline PenaltyArgs PenaltiesOf(const Call& call) {
  const auto number = [&](const char* name) { return call.operand(name).rows<const float>(); };
  return {number("repetition"), number("presence"), number("frequency")};
}

inline EditArgs EditsOf(const Call& call) {
  const Buffer seen = call.operand("seen"), tallies = call.operand("tallies");
  const Buffer ids = call.operand("bias_ids");
  const auto size = [](const Buffer& x) { return static_cast<uint32_t>(x ? x.core_size() : 0); };
  return {seen.rows<const uint32_t>(),
          tallies.rows<const uint32_t>(),
          PenaltiesOf(call),
          ids.rows<const uint32_t>(),
          call.operand("bias_values").rows<const float>(),
          size(seen),
          size(tallies) / 2,
          size(ids)};
}

inline Logits LogitsOf(const Call& call, std::string_view name = "logits") {
  const Buffer values = call.operand(name), bias = call.operand("bias");
  const Buffer bitmask = call.operand("bitmask"), vocab_size = call.operand("vocab_size");
  return {values.rows<const void>(),
          values.float_type(),
          static_cast<int32_t>(values.core().back()),
          bias.rows<const void>(),
          bias ? bias.float_type() : FloatType::kF32,
          bitmask.rows<const uint32_t>(),
          bitmask ? static_cast<int32_t>(std::min<int64_t>(bitmask.core().back(), 1 << 26)) : 0,
          vocab_size.rows<const int32_t>(),
          PerBeam(bias),
          PerBeam(bitmask),
          PerBeam(vocab_size),
          EditsOf(call)};
}

inline FilterArgs FilterOf(const Call& call, const Logits& logits) {
  const auto words = [&](const char* name) { return call.operand(name).rows<const uint32_t>(); };
  return {logits,
          {words("temperature"), words("top_p"), words("min_p"), words("top_k"), words("key"),
           words("counter")}};
}

inline FilterArgs FilterOf(const Call& call) { return FilterOf(call, LogitsOf(call)); }

// The tokens in result `first` and their log-probabilities in the next, if the call has those.
inline Ranking RankingOf(const Call& call, size_t first) {
  if (call.num_results() <= first) return {};
  const Buffer tokens = call.result(first);
  return {static_cast<uint32_t>(tokens.core_size()), tokens.rows<int32_t>().data,
          call.result(first + 1).rows<float>().data};
}

}  // namespace jaxdecode
