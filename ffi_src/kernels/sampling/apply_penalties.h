// Repetition, presence and frequency penalties. In place, it touches only the history's tokens.
#pragma once

#include "kernels/sampling/history.h"

namespace jaxdecode {

struct ApplyPenaltiesArgs {
  int64_t rows;
  int width;
  FloatType type;
  Rows<const void> logits;
  Rows<const int32_t> generated;
  int64_t generated_length;
  Rows<const int32_t> prompt;
  int64_t prompt_length;
  PenaltyArgs penalties;
  Rows<float> out;  // may be `logits`
};

cudaError_t LaunchApplyPenalties(const ApplyPenaltiesArgs& args, cudaStream_t stream);

}  // namespace jaxdecode
