#pragma once

#include "kernels/selection/logits.h"

namespace jaxdecode {

struct TopKArgs {
  Logits x;
  uint32_t k;
  Rows<void> values;
  Rows<int32_t> indices;
};

cudaError_t LaunchTopK(const TopKArgs& args, int64_t rows, cudaStream_t stream);

}  // namespace jaxdecode
