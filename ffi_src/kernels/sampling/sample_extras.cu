// The sampler, and then what a trainer or a server wants to know of the raw logits, from one read.
//
// It is a kernel of its own, since the plain sampler has no register to spare. The scan's summaries
// are of values, so the best raw logits are found through the raw total's table instead: the best n
// tokens lie in the best n units.
#include "kernels/sampling/sample_row.cuh"
#include "kernels/selection/distribution.cuh"

namespace jaxdecode {
namespace {

using namespace selection;

// The row's raw logits, as a source without bounds. A visit rereads whole units.
template <typename T>
struct RawTokens {
  SampleStorage& shared;

  JD_INLINE uint32_t last_id() const { return shared.row().width - 1; }

  // A warp's: a key with at least `count` tokens at or above it, or else 0. It starts to
  // fetch the units that hold those tokens, which have long left the cache in a large batch.
  JD_INLINE Key Bound(uint32_t count) const {
    if (count > kMaxUnits) return 0;
    const RowView& view = shared.row();
    Key keys[kLaneUnits], bound = ~Key{0};
    ForLaneUnits(view, [&](int i, uint32_t unit, bool real) {
      const uint32_t last = (unit + 1) * view.unit_tiles * kTile - 1;
      keys[i] = real ? MakeKey(shared.raw_table[unit].top, last) : 0;
    });
#pragma unroll 1
    for (; count; --count) {
      MaxKey next;
      for (const Key key : keys) next.Merge({key < bound ? key : 0});
      bound = next.AcrossWarp().key;
      const uint32_t id = IdOf(bound) - Lane() * kGroup;
      if (bound && id < view.width) PrefetchToL2(static_cast<const T*>(view.logits) + id);
    }
    return bound;
  }

  template <typename Visitor>
  JD_INLINE void Visit(Range range, Visitor visit) const {
    static_assert(CeilDiv(kMaxUnits, kWarps) <= kLanes, "a lane looks at a slot");
    const Units units(shared.row());
    const Reader<T> reader(RawView(shared.row()));
    const uint32_t first = units.FirstTile(Lane());
    const bool reaches = first < units.tiles && MakeKey(shared.raw_table[Units::Index(Lane())].top,
                                                        first * kTile) >= range.lo;
#pragma unroll 1
    for (uint32_t slots = __ballot_sync(kAllLanes, reaches); slots; slots &= slots - 1) {
      units.ForTiles(__ffs(slots) - 1, [&](uint32_t tile, bool) {
#pragma unroll 1
        for (uint32_t hits = reader.Hits(tile, Lane(), Outside(range.lo, range.hi)); hits;
             hits &= hits - 1) {
          const uint32_t id = TokenId<Reader<T>::kVectorRun>(tile, __ffs(hits) - 1);
          const float logit = reader.Raw(id);
          if (const Key key = MakeKey(logit, id); range.Holds(key)) visit(key, logit);
        }
      });
    }
  }
};

template <typename T>
JD_INLINE void WriteRanking(SampleStorage& shared, const Ranking& ranking, const Sampled& sampled) {
  const RowView& view = shared.row();
  const Distribution raw = sampled.valid
                               ? Unfiltered<T>(RawView(view), {shared.raw}, 1, shared.raw_table)
                               : Distribution{};
  const RankingWriter writer(ranking, team::Index(), raw);
  if (sampled.ranked >= ranking.size && !view.adjustment.active() && !view.mask) {
    if (team::Leads()) writer(sampled.keys, ranking.size, 0);  // top-k has listed them already
    return;
  }
  __syncthreads();
  const Range range{max(raw.cut, shared.bound), raw.kept().hi};
  const uint32_t found =
      raw.valid() ? ListBest(shared, RawTokens<T>{shared}, ranking.size, range, writer) : 0;
  if (team::Leads()) writer.PadFrom(found);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    SampleExtrasKernel(const SampleExtrasArgs args) {
  auto& shared = DynamicShared<SampleStorage>();
  const auto scanned = [&] {
    if (Warp() != kWarps - 1) return;  // which has the least to do
    const Key bound = RawTokens<T>{shared}.Bound(args.ranking.size);
    if (Lane() == 0) shared.bound = bound;
  };
  const auto wrote = [&](uint32_t token, float logit) {
    const Distribution tempered = isnan(logit) ? Distribution{} : shared.tempered;
    args.tempered_logprob[team::Index()] = tempered.Logprob(MakeKey(logit, token));
    args.entropy[team::Index()] = tempered.entropy;
  };
  const Sampled sampled = SampleRow<T, /*kExtras=*/true>(shared, args, scanned, wrote);
  if (args.ranking.size) WriteRanking<T>(shared, args.ranking, sampled);
}

}  // namespace

cudaError_t LaunchSampleExtras(const SampleExtrasArgs& args, int64_t rows, cudaStream_t stream) {
  return WithFloatType(args.filter.logits.type, [&](auto type) {
    return LaunchTeams(SampleExtrasKernel<decltype(type)>, sizeof(SampleStorage), rows,
                       SampleWork(args), stream, args);
  });
}

}  // namespace jaxdecode
