// Attention masks, one byte an element, 1 where a slot is attended.
#pragma once

#include "kernels/core/rows.h"

namespace jaxdecode {

struct AttentionMaskArgs {
  int64_t rows;
  int64_t width;
  Rows<const int32_t> tokens;
  Rows<const int32_t> pad_id;
  Rows<uint8_t> out;
};

// The first `window` slots of a row hold its prompt and the prompt's padding.
struct TokenMaskArgs {
  int64_t rows;
  int64_t width;
  int64_t window;
  bool pad_left;
  Rows<const int32_t> lengths;
  Rows<uint8_t> out;
};

cudaError_t LaunchAttentionMask(const AttentionMaskArgs& args, cudaStream_t stream);
cudaError_t LaunchTokenMask(const TokenMaskArgs& args, cudaStream_t stream);

}  // namespace jaxdecode
