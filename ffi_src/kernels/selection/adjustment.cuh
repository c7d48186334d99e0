// The policy for what changes every logit of a row, which today is the bias. What changes only a
// few is an edit, and comes first: see edits.cuh.
//
// Every read of a value goes through Apply, so a new adjustment is a member here, a term of
// `active` and a step of Apply. It must depend on the token alone, since tokens are read again in
// any order. Rows with no adjustment take a loop that has none of this code.
#pragma once

#include "kernels/selection/logits.h"
#include "kernels/selection/tiles.cuh"

namespace jaxdecode::selection {

// In each function T is the logits' type.
class Adjustment {
 public:
  template <typename T>
  JD_INLINE static Adjustment Of(const Logits& logits, uint32_t row, int64_t beam) {
    Adjustment adjustment{};
    if (logits.bias) {
      const bool is_f32 = adjustment.bias_is_f32_ = logits.bias_type == FloatType::kF32;
      adjustment.bias_ = static_cast<const char*>(logits.bias[row]) +
                         beam * logits.bias_per_beam * (is_f32 ? sizeof(float) : sizeof(T));
    }
    return adjustment;
  }

  // Whether any value may differ from its logit.
  JD_INLINE bool active() const { return bias_ != nullptr; }

  // Turns `x` from the logits of the tokens at `place` into their values.
  template <typename T, typename Place, int kCount>
  JD_INLINE void Apply(Place place, float (&x)[kCount]) const {
    if (!active()) return;
    const auto add = [&](int i, float bias) { x[i] += bias; };
    if (std::is_same_v<T, float> || bias_is_f32_) {
      place.Read(static_cast<const float*>(bias_), add);
    } else {
      place.Read(static_cast<const T*>(bias_), add);
    }
  }

 private:
  const void* bias_;
  bool bias_is_f32_;
};

}  // namespace jaxdecode::selection
