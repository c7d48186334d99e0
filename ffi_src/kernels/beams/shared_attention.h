// Attention of an entry's beams to the prompt that they share, and each to its own tokens.
#pragma once

#include "kernels/core/rows.h"

namespace jaxdecode {

// A row is a batch entry.
struct SharedAttentionArgs {
  int64_t rows;
  FloatType type;
  int beams, tokens, kv_heads, group, head_size, prompt_slots, own_slots;
  Rows<const void> query;                       // [beams, tokens, kv_heads, group, head_size]
  Rows<const void> prompt_keys, prompt_values;  // [kv_heads, prompt_slots, head_size]
  Rows<const uint8_t> prompt_mask;              // [prompt_slots], or absent
  Rows<const void> keys, values;                // [beams, kv_heads, own_slots, head_size]
  Rows<const int32_t> start;                    // [beams], or one for all
  int start_step;                               // 1 or 0
  Rows<void> out;                               // as `query`
};

cudaError_t LaunchSharedAttention(const SharedAttentionArgs& args, cudaStream_t stream);

}  // namespace jaxdecode
