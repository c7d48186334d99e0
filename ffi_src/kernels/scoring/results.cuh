// What the three forward kernels share: exact sums over kept tokens, and a row's results.
#pragma once

#include "kernels/scoring/score.h"
#include "kernels/selection/distribution.cuh"

namespace jaxdecode::scoring {

using namespace selection;

// Moments in fixed point, and a count. The mass is the one that the sampler draws from.
struct Tally {
  Sum mass, moment, count;

  JD_INLINE void Add(float value, const Masses& masses) {
    const float log2_ratio = Normaliser::Log2Ratio(value, masses.top(), masses.rate());
    mass.weight += masses(value);
    moment.weight += masses.FromRatio(-Floored(log2_ratio) * masses.Ratio(value));
    ++count.weight;
  }

  JD_INLINE Tally AcrossWarp() const {
    return {mass.AcrossWarp(), moment.AcrossWarp(), count.AcrossWarp()};
  }

  JD_INLINE Moments ToMoments(const Masses& masses) const {
    return {{masses.top(), masses.ToRatio(mass.weight)}, -masses.ToRatio(moment.weight)};
  }
};

// The tally of a source's tokens down to `cut`.
template <typename Source>
JD_INLINE Tally TallyOf(TeamStorage& storage, Source source, Key cut, const Masses& masses) {
  Tally tally;
  source.Visit({cut, HighestKey(masses.top())},
               [&](Key, float value) { tally.Add(value, masses); });
  return team::Reduce(storage, tally);
}

// The first block's: writes all but the ranking. `cut` is the one for the backward pass.
JD_INLINE void WriteScores(const ScoreArgs& args, float logprob, const Distribution& distribution,
                           Key cut, uint32_t num_kept) {
  if (threadIdx.x != 0) return;
  const uint32_t row = team::Index();
  const Scores& out = args.scores;
  out.logprob.data[row] = logprob;
  out.entropy.data[row] = distribution.entropy;
  out.top.data[row] = distribution.top;
  out.log_mass.data[row] = distribution.log_mass;
  out.cut_value.data[row] = ValueOf(cut);
  out.cut_id.data[row] = min(IdOf(cut), uint32_t{INT32_MAX});
  if (args.ranking.size) args.num_kept[row] = num_kept;
}

// Settles a row of padding, or one whose token is past the vocabulary, and says whether it was one.
JD_INLINE bool SettleUnread(const ScoreArgs& args, int32_t token) {
  if (token >= 0 && token < args.filter.logits.width) return false;
  if (!team::Leads()) return true;
  Distribution none;
  if (token < 0) none.entropy = 0;
  WriteScores(args, token < 0 ? 0 : NAN, none, none.cut, 0);
  RankingWriter(args.ranking, team::Index(), none).PadFrom(0);
  return true;
}

JD_INLINE float TemperatureOf(const FilterArgs& args, uint32_t row) {
  return Capped(__uint_as_float(*args.numbers[kTemperature][row]));
}

}  // namespace jaxdecode::scoring
