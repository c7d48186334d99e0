#pragma once

#include "kernels/selection/logits.h"

namespace jaxdecode {

struct SoftmaxArgs {
  Logits logits;
  Rows<const float> temperature;
  Rows<const bool> finished;
  Rows<const int32_t> eos_id;
  bool log;
  Rows<float> out;
};

cudaError_t LaunchSoftmax(const SoftmaxArgs& args, int64_t rows, cudaStream_t stream);

}  // namespace jaxdecode
