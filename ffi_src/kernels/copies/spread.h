// Copies each row to its beams, with filler around it: tiling, scattering and prompt layout.
#pragma once

#include "kernels/core/rows.h"

namespace jaxdecode {

struct SpreadArgs {
  int64_t rows = 0;
  int element_bytes = 0;

  // A row's run is elements [starts, ends) of its source, clamped to the source and to `window`.
  Rows<const void> source;
  int64_t source_length = 0;
  Rows<const int32_t> starts;  // 0 if absent
  Rows<const int32_t> ends;    // the source's length if absent

  // A row of `out` is `beams` lines of `width` elements. The first `copies` hold the run, at the
  // start of their first `window` elements or at the end of them. All else is `fill`.
  Rows<void> out;
  int64_t beams = 1;
  int64_t copies = 1;
  int64_t width = 0;
  int64_t window = 0;
  bool pad_left = false;
  Rows<const void> fill;
};

// A row's source may be its own first line, which is then left as it is.
cudaError_t LaunchSpread(const SpreadArgs& args, cudaStream_t stream);

// The same lines, transposed: `out` is [width, rows, beams], and every beam is a copy. It holds the
// `width` elements of each line from `*first_slot` on.
cudaError_t LaunchSpreadTimeMajor(const SpreadArgs& args, const int32_t* first_slot,
                                  cudaStream_t stream);

// Whole rows of `length` elements, each to `beams` lines of that length.
inline SpreadArgs WholeRows(int64_t rows, int element_bytes, Rows<const void> source,
                            int64_t length, Rows<void> out, int64_t beams) {
  SpreadArgs args;
  args.rows = rows;
  args.element_bytes = element_bytes;
  args.source = source;
  args.source_length = args.width = args.window = length;
  args.out = out;
  args.beams = args.copies = beams;
  return args;
}

}  // namespace jaxdecode
