// What a part says in a round: how far the row has got, a report, and then a list or a histogram.
//
// Every key in a message has a global id. A message starts as zeros, which say nothing.
#pragma once

#include "kernels/sampling/draw.cuh"
#include "kernels/selection/search_storage.cuh"
#include "kernels/selection/settings.cuh"
#include "kernels/split/split.h"

namespace jaxdecode::split {

using namespace selection;

// What a round does for a row.
enum class Phase : uint32_t { kOpening, kCounting, kWeighing, kReady, kTallying, kDone };

// A value's level is its order without the bits that are dead in every value of the row.
struct Levels {
  uint32_t dead_bits;

  JD_INLINE uint32_t operator()(float value) const { return Order(value) >> dead_bits; }
  JD_INLINE uint32_t OrderAt(uint32_t level) const {
    const uint32_t order = level << dead_bits;
    return order >> 31 ? order : order | ((1u << dead_bits) - 1);
  }
};

// What follows from the earlier rounds. All parts work out the same, but for `before`.
struct Progress {
  Phase phase;
  float top;        // NaN in an invalid row
  uint32_t lo, hi;  // the levels that the histogram covers
  // So far the row keeps the levels above `floor`, and the first `ties` tokens that lie on it. Of
  // those that lie on it, `before` are in earlier parts.
  uint32_t floor, ties, before;
  uint32_t count;  // of the kept tokens
  Key cut, pick;   // the pick is the token that is drawn or scored
  float raw;       // its raw logit
  float raw_top, raw_log_mass, log_mass, entropy;
};

struct Report {
  Key edge;  // the best token on opening, and the complement of the last kept one in a tally
  Key pick;
  // With a histogram, the weight above it and above the floor. In a tally, the mass and the moment.
  Weight sums[2];
  float raw;
  uint32_t count;
  Normaliser raw_total;
  Moments total;
};

struct Header {
  Progress progress;
  Report report;
};
static_assert(sizeof(Header) == 34 * sizeof(uint32_t), "as in jaxdecode/_ops/split/messages.py");

// An entry of a part's list of its best tokens.
struct Listed {
  float value;
  uint32_t not_id;
  float raw;

  JD_INLINE Key key() const { return not_id ? MakeKey(value, ~not_id) : 0; }
};
constexpr int kMaxShortK = 128;

// The rough histogram holds each cell's share of its part's mass, in units of 1 / kWhole. Cells lie
// on a grid that the temperature alone decides, so that the parts' histograms line up. The first is
// the top's, and the last stands for all that is left, and stays empty.
constexpr int kCells = 256;
constexpr float kWhole = 0x1p31f;

class Grid {
 public:
  JD_INLINE explicit Grid(float temperature) {
    step_ = __uint_as_float(__float_as_uint(temperature / 8) & 0x7f800000u), scale_ = 1 / step_;
  }

  // Whether cells around `top` are whole numbers with room to spare.
  JD_INLINE bool Serves(float top) const { return step_ > 0 && fabsf(top * scale_) < 0x1p22f; }
  JD_INLINE float Cell(float value) const { return floorf(value * scale_); }
  // How many cells a value lies below `top`, up to the last. It takes no branch and no conversion.
  JD_INLINE uint32_t Index(float value, float top) const {
    constexpr float kWholeNumbers = 0x1.8p23f;  // floats near this are one apart
    const float below =
        Cell(top) - (__fadd_rd(__fmul_rn(value, scale_), kWholeNumbers) - kWholeNumbers);
    return __float_as_uint(fminf(below, kCells - 1) + kWholeNumbers) % kCells;
  }
  // Bounds on a cell's values. The slack is for those just under zero, whose product underflows.
  JD_INLINE float Lowest(float cell) const { return (cell - 0x1p-30f) * step_; }
  JD_INLINE float Highest(float cell) const { return (cell + 1) * step_; }

 private:
  float step_, scale_;
};

// The exact histogram has a weight for each of these bins. They split the range evenly, best first.
constexpr int kSplitBinBits = 8, kSplitBins = 1 << kSplitBinBits;

JD_INLINE int BinShift(const Progress& row) {
  return max(0, 32 - __clz(row.hi - row.lo) - kSplitBinBits);
}

template <typename Word32>
struct MessageOf {
  template <typename T>
  using As = std::conditional_t<std::is_const_v<Word32>, const T, T>;

  Word32* words;

  JD_INLINE As<Header>& header() const { return *reinterpret_cast<As<Header>*>(words); }
  JD_INLINE As<Report>& report() const { return header().report; }
  JD_INLINE Word32* cells() const { return words + sizeof(Header) / sizeof(Word32); }
  JD_INLINE As<Weight>* bins() const { return reinterpret_cast<As<Weight>*>(cells()); }
  JD_INLINE As<Listed>* list(const SplitArgs& args) const {
    return reinterpret_cast<As<Listed>*>(words + args.list_at);
  }
};
using Message = MessageOf<uint32_t>;

// A row of a part is one block's work.
struct Storage : SearchStorage {
  Numbers numbers;
  Noise noise;
  uint32_t offset;  // the global id of the part's first token
  Normaliser raw_total;
  Moments total;
  // What one thread finds for the rest.
  Listed winner;
  struct {
    uint32_t bin, last;
    Weight ahead;
  } crossing;
};
static_assert(sizeof(Storage) <= kMaxSharedBytes);

JD_INLINE uint32_t WholeWidth(const SplitArgs& args) { return args.parts * args.width; }

JD_INLINE Masses MassesOf(const SplitArgs& args, const Settings& settings, float top) {
  return {top, RateOf(settings.temperature), WholeWidth(args)};
}

// The row's own message, as zeros. A barrier must come before anything is written in it.
JD_INLINE Message BlankMessage(const SplitArgs& args) {
  uint32_t* words = args.message[team::Index()];
  for (uint32_t i = threadIdx.x; i < args.words; i += kThreads) words[i] = 0;
  return {words};
}

// Loads the row's numbers, and the part's offset. The noise needs one more barrier.
JD_INLINE Settings Prepare(Storage& shared, const SplitArgs& args) {
  if (threadIdx.x == 0) shared.offset = args.part.value_or(team::Index(), 0) * args.width;
  LoadNumbers(shared.numbers, args.filter, team::Index());
  const Numbers& numbers = shared.numbers;
  if (threadIdx.x == 0) {
    shared.noise = {numbers[kKey], Word{numbers[kCounter].x} << 32 | numbers[kCounter].y,
                    args.mode};
  }
  return Settings(numbers, WholeWidth(args));
}

// A warp's: offers a batch of a part's tokens under their global ids.
template <typename Batch>
JD_INLINE void OfferBatch(Draw& draw, const Batch& batch, uint32_t offset, uint32_t wanted) {
  uint32_t ids[Batch::kSize];
  for (int i = 0; i < Batch::kSize; ++i) ids[i] = batch.ids[i] + offset;
  draw.Offer(ids, batch.values, wanted);
}

// A warp's: reports the token that a draw from the part found, if a lane holds it.
template <typename T>
JD_INLINE void ReportDrawn(Report& report, const RowView& view, uint32_t offset, Winner own) {
  if (Lane() != FirstLane(own.key != 0)) return;
  report.pick = MakeKey(own.value, IdOf(own.key));
  report.raw = Reader<T>(view).Raw(IdOf(own.key) - offset);
}

}  // namespace jaxdecode::split
