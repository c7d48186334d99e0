// Sets banned logits to -inf. In place, it leaves alone what it need not change.
#pragma once

#include "kernels/core/rows.h"

namespace jaxdecode {

struct ApplyBitmaskArgs {
  int64_t rows;
  int width;
  int words;  // no more than the width needs
  FloatType type;
  Rows<const void> logits;
  Rows<const uint32_t> bitmask;
  Rows<const uint8_t> selected;  // every row if absent
  Rows<void> out;                // may be `logits`
};

cudaError_t LaunchApplyBitmask(const ApplyBitmaskArgs& args, cudaStream_t stream);

}  // namespace jaxdecode
