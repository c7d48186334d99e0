// Every launch shape and threshold of the kernels. They were chosen by timing on Hopper cards.
// Each section uses the terms of the files that it names.
#pragma once

#include <cstdint>

namespace jaxdecode {

constexpr int kLanes = 32;  // threads in a warp

// A multiprocessor's shared memory, on the cards that the code is being compiled for: 8.6, 8.9 and
// 12.x have 100 KB, and the others at least 164.
#if __CUDA_ARCH__ == 860 || __CUDA_ARCH__ == 890 || __CUDA_ARCH__ / 100 == 12
constexpr int kSharedBytesPerSm = 100 * 1024;
#else
constexpr int kSharedBytesPerSm = 164 * 1024;
#endif

namespace lines {  // core/lines.cuh

constexpr int kBlock = 256;
constexpr int kInFlight = 4;      // vectors a thread
constexpr int kBlocksAtOnce = 4;  // on one multiprocessor, with room to spare

}  // namespace lines

namespace selection {

// selection/tiles.cuh. The sizes of a group and a unit fix the order of floating-point sums, so
// unlike the rest of this file they decide the last bits of results.
constexpr int kGroup = 32;              // tokens in a group
constexpr int kTile = kGroup * kLanes;  // tokens in a tile
constexpr int kMaxUnits = 160;          // in a row

// selection/team.cuh
constexpr int kThreads = 256;  // in a block
constexpr int kWarps = kThreads / kLanes;
constexpr int kMaxTeam = 16;  // blocks
// Two blocks of this size fit in 164 KB. One step more would take 32 KB from the L1 cache.
constexpr int kMaxSharedBytes = 81 * 1024;
// Two blocks leave a thread 128 registers. Where only one fits, a thread may take 255.
constexpr int kBlocksPerSm = kSharedBytesPerSm >= 2 * kMaxSharedBytes ? 2 : 1;

// selection/scan.cuh and tokens.cuh
constexpr int kSummaryBatch = 4;  // summaries that a thread loads at once
constexpr int kBatch = 4;         // tokens that a thread works on at once
constexpr int kStackStep = 8;     // tokens that a thread hands its warp at once

// selection/list.cuh and sort.cuh
constexpr int kListCapacity = 2048;
constexpr int kMaxListed = kListCapacity * 3 / 4;  // ranks settled by one list, with room for ties
constexpr int kDirectSort = 128;                   // keys that are sorted by comparing every pair
constexpr int kSortStep = 8;                       // keys that a thread compares at once
constexpr int kKeysPerSplitter = 8;

// selection/guess.cuh
constexpr int kMaxGuess = 256;  // the largest k that a guess bounds well enough
// A guess by count resolves distances from the best down to this, in 2^kOctaveBits bins an octave.
constexpr float kNearestDistance = 0.5f;
constexpr int kOctaveBits = 4;
constexpr float kMassBinsPerOctave = 4;
// To guess a nucleus, what a group weighs beside its best token counts as this many equal tokens.
constexpr int kRestTokens = 4;
// The guess lists the tokens below which lie between 1 and this many times top-p's dropped mass.
constexpr float kGuessMargin = 1.3f;
constexpr uint32_t kMaxGuessedPerGroup = 3;  // of a nucleus's tokens

// selection/histogram.cuh and search.cuh
constexpr int kBinBits = 9;
constexpr int kBins = 1 << kBinBits;
constexpr int kBinCopies = 16;  // of the rough histogram
// A nucleus of this share of the row is drawn from through the sieve, once its cut is known.
constexpr float kDenseNucleus = 0.4f;
// The values below the best that a first histogram of counts resolves: real logits' range.
constexpr float kCountSpan = 31;
// To find the best k: the most bounds that a guess may let through, and a histogram's slack.
constexpr uint32_t MostGuessed(uint32_t k) { return 2 * k + 2 * kDirectSort; }
constexpr uint32_t CountSlack(uint32_t k) {
  return k / 4 > kDirectSort / 2 ? k / 4 : kDirectSort / 2;
}

// sampling/sample_row.cuh and draw.cuh. A draw from a whole row first settles the tokens this many
// nats from the best. Their score prunes the rest.
constexpr float kDrawHead = 5;
// A row guesses a score instead if it is flat, which is to weigh this many times its best token, or
// has few tokens for each thread.
constexpr float kFlatMass = 64;
constexpr int kFewTokens = 48;
// The winner's score falls this far below the log of the mass in one draw of 1600.
constexpr float kLikelyShortfall = 2;
// A tile is sieved whole if this many of 32 samples need a hash.
constexpr int kDenseSamples = 12;

// beams/beam_candidates.cu. Past this many keys an entry, each beam first lists only
// kBeamListFactor times its even share of the candidates, and at least kMinBeamList.
constexpr int64_t kMaxMergedKeys = 65536;
constexpr int kBeamListFactor = 4;
constexpr int kMinBeamList = 64;
constexpr int kMergedKeysPerBlock = 4096;
constexpr int kMergedKeysInFlight = 4;  // keys that a thread loads at once

}  // namespace selection

namespace scoring {

// scoring/score.cu
// A tile of float32 takes 16 more registers.
constexpr int ForwardBlocksPerSm(int logit_bytes) { return logit_bytes == 2 ? 3 : 2; }
// scoring/score_listed.cu
constexpr int kListedPerBlock = 4096;
// scoring/score_backward.cu
constexpr int kPlainBackwardBlocksPerSm = 4, kBackwardBlocksPerSm = 2;
constexpr int kWarpTiles = 4;  // that a warp writes, where the rows fill the card

}  // namespace scoring

namespace bitmask {  // sampling/apply_bitmask.cu

constexpr int kHeldWhenBusy = 3;  // vectors a thread, where the logits fill the card

}  // namespace bitmask

namespace penalties {  // sampling/apply_penalties.cu

constexpr int kInFlight = 4;  // tokens of the history that a thread loads at once
// Logits a thread. Narrow slices spread a few rows over the card. Wide ones read the history fewer
// times.
constexpr int kNarrow = 8, kWide = 24;

}  // namespace penalties

namespace reorder {  // beams/reorder_beams.cu

// Searches of more than kManyBeams get blocks of kMaxBlock threads, which keeps a tile's columns at
// least 64 bytes wide. Others get half as many.
constexpr int kMaxBlock = 512;
constexpr int kManyBeams = 128;
constexpr int kHeld = 8;  // units that a thread holds
constexpr int kBlocksPerMultiprocessor = 8;

}  // namespace reorder

namespace lookup {  // drafts/lookup.cu

constexpr int kBlock = 1024;
constexpr int kInFlight = 16;   // tokens that a thread loads at once
constexpr int kMaxOthers = 16;  // other samples, each with its own part of the block

}  // namespace lookup

namespace automaton {  // constraints/automaton.cu

constexpr int kMaskBlock = 256, kAdvanceBlock = 128;
// A block's part of a mask is at most this long, and shorter where that is needed to fill the card.
constexpr int kPartWords = 6144;
constexpr int kWordsInFlight = 8;  // a thread's, of the sure tokens
constexpr int kQueued = 2048;      // listed tokens that a block looks through at a time
constexpr int kBlocksPerSm = 3;

}  // namespace automaton

namespace bans {  // constraints/bans.cu

constexpr int kBlock = 512, kAppendBlock = 128;
constexpr int kPartWords = 8192;
constexpr int kInFlight = 8;  // tokens of the text that a thread loads at once
// A warp's lanes match alone for so many tokens, and for as long as more than a few still match.
constexpr int kAloneTokens = 8, kFewMatches = 4;

}  // namespace bans

namespace spread {  // copies/spread.cu

// A crew writes its piece to this many beams, so most of its reads come from the L1 cache.
constexpr int kBeamsPerCrew = 8;
constexpr int kTile = 64;  // rows and slots that a block transposes
constexpr int kBlocksPerSm = 4;

}  // namespace spread
}  // namespace jaxdecode
