// Rows of logits, and the options that change their values before any selection.
#pragma once

#include "kernels/core/rows.h"

namespace jaxdecode {

struct Logits {
  Rows<const void> values;
  FloatType type;
  int32_t width;

  Rows<const void> bias;  // in float32 or in `type`
  FloatType bias_type;
  Rows<const uint32_t> bitmask;
  int32_t mask_words;
  Rows<const int32_t> vocab_size;

  // For operands that hold a part for each beam: how far apart the parts are, or 0 if shared.
  int32_t bias_per_beam, bitmask_per_beam, vocab_size_per_beam;
};

}  // namespace jaxdecode
