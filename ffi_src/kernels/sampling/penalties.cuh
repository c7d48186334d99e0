// What the penalties do to one logit, and how often a row has generated a token.
#pragma once

#include <cmath>

#include "kernels/core/ptx.cuh"
#include "kernels/sampling/history.h"

namespace jaxdecode {

struct Penalties {
  float repetition, presence, frequency;

  JD_INLINE static Penalties Of(const PenaltyArgs& args, uint32_t row) {
    return {args.repetition.value_or(row, 1.0f), args.presence.value_or(row, 0.0f),
            args.frequency.value_or(row, 0.0f)};
  }

  JD_INLINE bool valid() const {
    return repetition > 0 && isfinite(repetition) && isfinite(presence) && isfinite(frequency);
  }
  JD_INLINE bool never_raise() const { return repetition >= 1 && presence >= 0 && frequency >= 0; }

  // For a token of the prompt or the output, which the row has generated so many `times`.
  JD_INLINE float operator()(float logit, uint32_t times) const {
    const float x = logit > 0 ? logit / repetition : __fmul_rn(logit, repetition);
    return times ? fmaf(-frequency, static_cast<float>(times), x - presence) : x;
  }
};

// The place that holds `id`, or else the empty one where it belongs.
JD_INLINE uint32_t PlaceOf(uint32_t id, const TokenCount* table, uint32_t places) {
  const uint32_t hash = id * 0x9e3779b1u;
  uint32_t place = (hash ^ hash >> 15) % places;
  // A history is never full, but no table that a caller makes up may hang the card.
#pragma unroll 1
  for (uint32_t left = places - 1; left; --left) {
    if (const TokenCount tally = table[place]; tally.count == 0 || tally.id == id) break;
    place = place + 1 == places ? 0 : place + 1;
  }
  return place;
}

}  // namespace jaxdecode
