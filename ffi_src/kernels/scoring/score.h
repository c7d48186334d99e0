// The log-probability of a given token in each row, the row's entropy, and their gradient.
#pragma once

#include "kernels/selection/logits.h"

namespace jaxdecode {

// Replay keeps a set that a sampler recorded, and the token. A row is listed if the record is
// whole. Otherwise it keeps the `num_kept` best tokens instead.
struct Replay {
  Rows<const int32_t> tokens;  // distinct, or negative for none; absent without replay
  int32_t size;
  Rows<const int32_t> num_kept;

  __host__ __device__ bool Lists(uint32_t row) const {
    return tokens && num_kept.value_or(row, 0) <= size;
  }
};

// What the forward pass gives for each row, and the backward pass takes. The cut is as in key.cuh.
// `log_mass` is NaN in a row that has no gradient: one that is padding, invalid or greedy.
struct Scores {
  Rows<float> logprob, entropy, top, log_mass, cut_value;
  Rows<int32_t> cut_id;
};

struct ScoreArgs {
  FilterArgs filter;           // with no filter under replay
  Rows<const int32_t> tokens;  // negative in a row of padding
  Replay replay;
  Scores scores;
  Ranking ranking;
  int32_t* num_kept;  // with a ranking
};

struct ScoreBackwardArgs {
  Logits logits;
  Rows<const float> temperature;
  Rows<const int32_t> tokens;
  Replay replay;
  Scores scores;
  Rows<const float> d_logprob, d_entropy, d_mass;  // 0 if absent
  Rows<void> d_logits;                             // may be the logits
};

cudaError_t LaunchScore(const ScoreArgs& args, int64_t rows, cudaStream_t stream);
cudaError_t LaunchScoreBackward(const ScoreBackwardArgs& args, int64_t rows, cudaStream_t stream);

// LaunchScore's parts: for listed rows, and for other rows that have a filter or a ranking.
cudaError_t LaunchScoreListed(const ScoreArgs& args, int64_t rows, cudaStream_t stream);
cudaError_t LaunchScoreFiltered(const ScoreArgs& args, int64_t rows, cudaStream_t stream);

}  // namespace jaxdecode
