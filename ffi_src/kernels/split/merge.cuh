// Merges the messages of a round into the row's progress.
//
// Every device does this for itself, on the same messages and in the same order. So all reach the
// same verdict, and agree on whether another round is needed.
#pragma once

#include "kernels/scoring/results.cuh"
#include "kernels/split/messages.cuh"

namespace jaxdecode::split {

using scoring::Tally;

// Starts to bring the messages to the L1 cache, or each step of a merge would wait for its own.
JD_INLINE void FetchMessages(const SplitArgs& args) {
  constexpr uint32_t kSectorWords = 8, kFetchedWords = 8192;
  const uint32_t* heard = args.heard[team::Index()];
  const uint32_t words = min(args.parts * args.heard_words, kFetchedWords);
#pragma unroll 2
  for (uint32_t i = threadIdx.x * kSectorWords; i < words; i += kThreads * kSectorWords) {
    asm volatile("{ .reg .u32 word; ld.global.ca.u32 word, [%0]; }" ::"l"(heard + i));
  }
}

class Merger {
 public:
  JD_INLINE Merger(Storage& shared, const SplitArgs& args, const Settings& settings)
      : shared_(shared), args_(args), settings_(settings), heard_(args.heard[team::Index()]) {
    __syncthreads();
    row_ = From(own_part()).header().progress;
  }

  // A barrier must come before the block uses its shared memory for anything else.
  JD_INLINE Progress Run() {
    if (row_.phase == Phase::kOpening) {
      Open();
    } else if (row_.phase == Phase::kTallying) {
      AddTallies();
    } else if (row_.phase == Phase::kCounting || row_.phase == Phase::kWeighing) {
      Narrow();
    }
    return row_;
  }

 private:
  JD_INLINE MessageOf<const uint32_t> From(uint32_t part) const {
    return {heard_ + size_t{part} * args_.heard_words};
  }
  JD_INLINE uint32_t own_part() const { return shared_.offset / args_.width; }
  JD_INLINE uint32_t PartOf(uint32_t id) const { return min(id / args_.width, args_.parts - 1); }
  JD_INLINE Levels levels() const { return {args_.dead_bits}; }
  JD_INLINE Masses masses() const { return MassesOf(args_, settings_, row_.top); }

  // A warp's: calls use(report) with the lane's share of the reports.
  template <typename Use>
  JD_INLINE void ForReports(Use use) const {
#pragma unroll 1
    for (uint32_t part = Lane(); part < args_.parts; part += kLanes) use(From(part).report());
  }

  template <typename Sums>
  JD_INLINE static Sums Joined(Sums a, Sums b, float rate) {
    Sums both;
    both.top = MaxOrNan(a.top, b.top);
    both.AddLower(a, rate), both.AddLower(b, rate);
    return both;
  }

  JD_INLINE void Open() {
    const float rate = RateOf(settings_.temperature);
    MaxKey best, pick;
    Normaliser raw;
    Moments total;
    Sum count;
    ForReports([&](const Report& report) {
      best.Merge({report.edge}), pick.Merge({report.pick}), count.weight += report.count;
      raw = Joined(raw, report.raw_total, kLog2E), total = Joined(total, report.total, rate);
    });
    best = best.AcrossWarp();
    raw = MergeAcrossWarp<Normaliser, 1>({raw}, kLog2E);
    total = MergeAcrossWarp<Moments, 1>({total}, rate);
    row_.top = ValueOf(best.key), row_.raw_top = raw.top, row_.raw_log_mass = logf(raw.sum);
    row_.floor = levels()(-INFINITY), row_.lo = row_.floor + 1, row_.hi = levels()(row_.top);

    if (!settings_.Valid(row_.top)) return Finish(Distribution{}, 0);
    if (args_.tokens || settings_.Greedy(row_.top)) TakePick(pick.AcrossWarp().key);
    if (settings_.Greedy(row_.top)) return Finish(Distribution::Greedy(best.key), 1);
    if (settings_.KeepsAll()) {
      DrawFromPicks();
      return Finish(Distribution::Of(total, settings_.temperature, AllowedUpTo(row_.top).lo),
                    count.AcrossWarp().weight);
    }
    if (settings_.top_k != 0 && settings_.top_k <= args_.short_k) return MergeLists();
    row_.phase = settings_.top_k != 0  ? Phase::kCounting
                 : settings_.top_p < 1 ? Phase::kWeighing
                                       : Phase::kReady;
    if (row_.phase == Phase::kWeighing) BoundRange(total);
  }

  JD_INLINE void Finish(const Distribution& distribution, uint32_t count) {
    row_.phase = Phase::kDone, row_.count = count;
    row_.cut = distribution.cut, row_.top = distribution.top;
    row_.log_mass = distribution.log_mass, row_.entropy = distribution.entropy;
  }

  JD_INLINE void Finish(const Tally& tally, Key cut) {
    Finish(Distribution::Of(tally.ToMoments(masses()), settings_.temperature, cut),
           tally.count.weight);
  }

  // Takes the pick of the part that holds the id of `key`.
  JD_INLINE void TakePick(Key key) {
    const Report& report = From(PartOf(IdOf(key))).report();
    row_.pick = report.pick, row_.raw = report.raw;
  }

  JD_INLINE void DrawFromPicks() {
    if (args_.tokens) return;
    Draw draw(shared_.noise, masses(), settings_.temperature);
#pragma unroll 1
    for (uint32_t part = Lane(); __any_sync(kAllLanes, part < args_.parts); part += kLanes) {
      const Key pick = part < args_.parts ? From(part).report().pick : 0;
      draw.Offer<1>({IdOf(pick)}, {ValueOf(pick)}, pick != 0);
    }
    TakePick(draw.best().AcrossWarp().key);
  }

  // A warp's: a key that k of the listed tokens reach, in one part or in an even share of each.
  JD_INLINE Key ListedFloor() const {
    const uint32_t k = settings_.top_k, share = CeilDiv(k, args_.parts);
    MaxKey in_one, not_in_each;
#pragma unroll 1
    for (uint32_t part = Lane(); part < args_.parts; part += kLanes) {
      const Listed* list = From(part).list(args_);
      in_one.Merge({list[k - 1].key()}), not_in_each.Merge({~list[share - 1].key()});
    }
    return max(max(in_one.AcrossWarp().key, ~not_in_each.AcrossWarp().key), Key{1});
  }

  // The best k of the row are among the best k of its parts.
  JD_INLINE void MergeLists() {
    static_assert(kMaxShortK <= kThreads, "a thread takes a rank");
    const uint32_t k = settings_.top_k;
    const Key floor = ListedFloor();
    const List list = shared_.NewList();
#pragma unroll 1
    for (uint32_t part = Warp(); part < args_.parts; part += kWarps) {
#pragma unroll 2
      for (uint32_t i = Lane(); i < k; i += kLanes) {
        if (const Key key = From(part).list(args_)[i].key(); key >= floor) list.Add(key);
      }
    }
    const uint32_t count = list.Close();
    const Key* keys = shared_.SortedList(count);
    const Key key = threadIdx.x < min(count, k) ? keys[threadIdx.x] : 0;

    const Masses weigh = masses();
    Weight total;
    const Weight ahead =
        team::BlockExclusiveSum(shared_.team, key ? weigh(ValueOf(key)) : 0, &total);
    const bool kept =
        key && ahead < settings_.Target(total) && key >= settings_.MinPFloor(row_.top);
    Tally tally;
    if (kept) tally.Add(ValueOf(key), weigh);
    if (!args_.tokens) {
      Draw draw(shared_.noise, weigh, settings_.temperature);
      if (__any_sync(kAllLanes, kept)) draw.Offer<1>({IdOf(key)}, {ValueOf(key)}, kept);
      const uint32_t id = IdOf(team::Reduce(shared_.team, draw.best()).key);
      const Listed* holder = From(PartOf(id)).list(args_);
      if (threadIdx.x < k && holder[threadIdx.x].not_id == ~id) {
        shared_.winner = holder[threadIdx.x];
      }
    }
    tally = team::Reduce(shared_.team, tally);
    if (!args_.tokens) row_.pick = shared_.winner.key(), row_.raw = shared_.winner.raw;
    Finish(tally, keys[tally.count.weight - 1]);
  }

  // Narrows the range to the cells in which top-p's cut must lie.
  JD_INLINE void BoundRange(Normaliser total) {
    static_assert(kCells == kThreads);
    // Of the row's mass. Each token was rounded to a unit, and the float sums are good to 1e-5.
    const float margin = 5e-5f + WholeWidth(args_) / kWhole + args_.parts * 0x1p-22f;
    const Grid grid(settings_.temperature);
    if (!grid.Serves(2 * row_.top)) return;  // so it served every part whose top is near
    const float first = grid.Cell(row_.top), rate = RateOf(settings_.temperature);
    float share = 0;
#pragma unroll 8
    for (uint32_t part = 0; part < args_.parts; ++part) {
      const Normaliser own = From(part).report().total;
      const float cell = threadIdx.x - (first - grid.Cell(own.top));
      const uint32_t units = From(part).cells()[static_cast<int>(fmaxf(cell, 0))];
      share += cell >= 0 ? units * own.Against(row_.top, rate) : 0;
    }
    if (threadIdx.x == 0) shared_.crossing.bin = shared_.crossing.last = kCells - 1;
    Weight all;
    const Weight own = __float2ull_rn(share / total.sum);
    const Weight ahead = team::BlockExclusiveSum(shared_.team, own, &all);
    const auto crosses = [&](float p) {
      const Weight target = __float2ull_rn(fmaxf(p * kWhole, 1));
      return ahead < target && target <= ahead + own;
    };
    if (crosses(settings_.top_p - margin)) shared_.crossing.bin = threadIdx.x;
    if (crosses(settings_.top_p + margin)) shared_.crossing.last = threadIdx.x;
    __syncthreads();
    const uint32_t last = shared_.crossing.last;
    row_.hi = min(row_.hi, levels()(grid.Highest(first - shared_.crossing.bin)));
    if (last < kCells - 1) row_.lo = levels()(grid.Lowest(first - last));
  }

  // Finds where the weight reaches its target: in a bin, or else among the ties on the floor.
  JD_INLINE void Narrow() {
    static_assert(kSplitBins == kThreads);
    const bool counts = row_.phase == Phase::kCounting;
    const auto weight_of = [&](uint32_t level) {
      return counts ? 1 : masses()(FromOrder(levels().OrderAt(level)));
    };
    Weight weight = 0;
#pragma unroll 8
    for (uint32_t part = 0; part < args_.parts; ++part) weight += From(part).bins()[threadIdx.x];
    Both<Sum, Sum> sums;
    ForReports([&](const Report& report) {
      sums.first.weight += report.sums[0], sums.second.weight += report.sums[1];
    });
    sums = sums.AcrossWarp();
    const Weight above = sums.first.weight, all = sums.second.weight;
    Weight inside;
    const Weight ahead = above + team::BlockExclusiveSum(shared_.team, weight, &inside);
    const Weight target =
        counts ? settings_.top_k : settings_.Target(all + row_.ties * weight_of(row_.floor));

    if (target > all) {
      if (!counts) row_.ties = CeilDiv<Weight>(target - all, weight_of(row_.floor));
      return EndSearch();
    }
    // The range always holds the cut. Were that ever not so, no token is better than a wrong one.
    if (target <= above || target > above + inside) return Finish(Distribution{}, 0);
    if (ahead < target && target <= ahead + weight) shared_.crossing = {threadIdx.x, 0, ahead};
    __syncthreads();
    const int shift = BinShift(row_);
    row_.hi -= shared_.crossing.bin << shift;
    row_.lo = row_.hi - min(row_.hi - row_.lo, (1u << shift) - 1);
    if (row_.lo != row_.hi) return;

    Sum earlier;
    for (uint32_t part = Lane(); part < own_part(); part += kLanes) {
      earlier.weight += From(part).bins()[shared_.crossing.bin];
    }
    const Weight each = weight_of(row_.lo);
    row_.floor = row_.lo, row_.ties = CeilDiv(target - shared_.crossing.ahead, each);
    row_.before = earlier.AcrossWarp().weight / each;
    EndSearch();
  }

  JD_INLINE void EndSearch() {
    const bool weighs = row_.phase == Phase::kCounting && settings_.top_p < 1;
    row_.phase = weighs ? Phase::kWeighing : Phase::kReady;
    row_.lo = row_.floor + 1, row_.hi = levels()(row_.top);
  }

  JD_INLINE void AddTallies() {
    Tally tally;
    MaxKey complement;
    ForReports([&](const Report& report) {
      tally.mass.weight += report.sums[0], tally.moment.weight += report.sums[1];
      tally.count.weight += report.count, complement.Merge({report.edge});
    });
    DrawFromPicks();
    Finish(tally.AcrossWarp(), ~complement.AcrossWarp().key);
  }

  Storage& shared_;
  const SplitArgs& args_;
  const Settings& settings_;
  const uint32_t* heard_;
  Progress row_;
};

}  // namespace jaxdecode::split
