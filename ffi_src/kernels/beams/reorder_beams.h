// Gives each beam its parent's slots, in place, for many leaves at once.
#pragma once

#include <vector>

#include "kernels/core/rows.h"

namespace jaxdecode {

constexpr int kMaxReorderBeams = 1024;

// A row of a leaf is [beams, segments, slots, slot_bytes]. Where the slots are a row axis instead,
// `segments` is 1 and a row is [beams, slot_bytes].
struct ReorderLeaf {
  const char* in;
  char* out;  // may be `in`
  int64_t beam_bytes;
  int64_t segments;
  int64_t slot_bytes;
  int64_t slot_stride;
  int slots;
  bool timed;  // whether `start` and `stop` apply
};

// A slot number for all of a row's beams, or for each.
struct SlotBound {
  Rows<const int32_t> values;  // no bound if absent
  bool per_beam;
};

struct ReorderArgs {
  int64_t rows;
  int beams;
  Rows<const int32_t> parents;
  SlotBound start;
  SlotBound stop;
  Rows<const int32_t> slots;  // each row's slot, where the slots are a row axis
};

cudaError_t LaunchReorder(const ReorderArgs& args, const std::vector<ReorderLeaf>& leaves,
                          cudaStream_t stream);

}  // namespace jaxdecode
