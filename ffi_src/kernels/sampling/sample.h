#pragma once

#include "kernels/selection/logits.h"

namespace jaxdecode {

// What a row is given besides its logits: three floats, an int32, and two pairs of words. The
// counter is the flat index of the row's first token, high word first.
enum Number { kTemperature, kTopP, kMinP, kTopK, kKey, kCounter, kNumbers };

struct FilterArgs {
  Logits logits;
  Rows<const uint32_t> numbers[kNumbers];
};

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
