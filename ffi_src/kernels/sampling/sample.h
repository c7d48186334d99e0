#pragma once

#include "kernels/selection/logits.h"

namespace jaxdecode {

struct FilterLogitsArgs {
  FilterArgs filter;
  Rows<float> out;
};

struct SampleArgs {
  FilterArgs filter;
  uint32_t coarse;  // all ones, or zero if the noise takes 64 random bits
  int32_t* token;
  float* logprob;
  float* raw_logprob;
  bool* valid;
};

cudaError_t LaunchFilterLogits(const FilterLogitsArgs& args, int64_t rows, cudaStream_t stream);
cudaError_t LaunchSample(const SampleArgs& args, int64_t rows, cudaStream_t stream);

}  // namespace jaxdecode
