#pragma once

#include "kernels/selection/logits.h"

namespace jaxdecode {

// Here a row of every buffer is a batch entry, with all its beams.
struct BeamCandidatesArgs {
  Logits logits;
  uint32_t beams;
  Rows<const float> scores;
  int32_t scores_per_beam;  // 0 if the beams share one score
  Rows<const float> diversity_rate;
  bool normalize;
  uint32_t count;

  Rows<float> score;
  Rows<int32_t> parent, token;

  Rows<void> keys;         // scratch: 8 bytes for each of min(count, width) candidates a beam
  Rows<void> normalisers;  // scratch: 8 bytes a beam
  Rows<void> merge;        // scratch: 16 bytes
};

cudaError_t LaunchBeamCandidates(const BeamCandidatesArgs& args, int64_t entries,
                                 cudaStream_t stream);

}  // namespace jaxdecode
