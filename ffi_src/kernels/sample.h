#pragma once

#include "kernels/logits.h"

namespace jaxdecode {

struct FilterArgs {
  Logits logits;
  Rows<const float> temperature, top_p, min_p;
  Rows<const int32_t> top_k;
};

struct FilterLogitsArgs {
  FilterArgs filter;
  Rows<float> out;
};

struct SampleArgs {
  FilterArgs filter;
  Rows<const uint32_t> key;      // two words
  Rows<const uint32_t> counter;  // the flat index of the row's first token, high word first
  bool fine;                     // whether the noise takes 64 random bits
  int32_t* token;
  float* logprob;
  float* raw_logprob;
  bool* valid;
};

cudaError_t LaunchFilterLogits(const FilterLogitsArgs& args, int64_t rows, cudaStream_t stream);
cudaError_t LaunchSample(const SampleArgs& args, int64_t rows, cudaStream_t stream);

}  // namespace jaxdecode
