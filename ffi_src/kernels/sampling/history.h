// A row's history: what its penalties need to know of its tokens so far, at the same cost however
// many there are. jaxdecode/_ops/sampling/history.py defines it.
#pragma once

#include "kernels/core/rows.h"

namespace jaxdecode {

// A place in a hash table with linear probing. An empty one is all zeros.
struct alignas(8) TokenCount {
  uint32_t id, count;
};

struct PenaltyArgs {
  Rows<const float> repetition, presence, frequency;  // each is off if absent
};

struct RememberArgs {
  Rows<const uint32_t> seen, tallies;  // the tallies may be absent
  Rows<uint32_t> new_seen, new_tallies;
  uint32_t words, places;
  Rows<const int32_t> tokens;
  uint32_t count;
};

cudaError_t LaunchRemember(const RememberArgs& args, int64_t rows, cudaStream_t stream);

}  // namespace jaxdecode
