// Sampling and scoring a row whose tokens lie in equal, consecutive parts on several devices.
//
// The work goes in rounds. In each, every part writes a message of a fixed size, and the caller
// gathers those on every device. jaxdecode/_ops/split/rounds.py says what the rounds are.
#pragma once

#include "kernels/sampling/sample.h"

namespace jaxdecode {

struct SplitArgs {
  FilterArgs filter;           // the logits are the part's, and absent from LaunchSplitSettle
  Rows<const int32_t> part;    // its number
  Rows<const int32_t> tokens;  // global ids to score, or absent to draw
  Mode mode;
  uint32_t parts, width;       // a part's width
  uint32_t short_k;            // the largest top-k that the first round settles
  uint32_t ranked;             // how many of its best tokens a part lists at least
  uint32_t list_at;            // the word of a first message at which that list begins
  uint32_t dead_bits;          // the low bits that no value has set
  bool may_tally;              // whether this round may tally, or a row that is ready must wait
  Rows<const uint32_t> heard;  // every part's last message
  uint32_t heard_words;        // in each
  Rows<uint32_t> message;
  uint32_t words;
};

// With the fields of `Outcome` in jaxdecode/_ops/split/messages.py.
struct SplitSettleArgs : SplitArgs {
  int32_t* pending;
  bool* valid;
  int32_t *token, *count, *cut_id;
  float *logprob, *raw_logprob, *entropy, *value, *cut_value, *top, *log_mass, *raw_top,
      *raw_log_mass;
};

cudaError_t LaunchSplitOpen(const SplitArgs& args, int64_t rows, cudaStream_t stream);
cudaError_t LaunchSplitAdvance(const SplitArgs& args, int64_t rows, cudaStream_t stream);
cudaError_t LaunchSplitSettle(const SplitSettleArgs& args, int64_t rows, cudaStream_t stream);

}  // namespace jaxdecode
