// Bans that depend on a row's last tokens. jaxdecode/constraints/_history/ describes the arrays.
#pragma once

#include "kernels/core/rows.h"

namespace jaxdecode {

// The columns of a row's state.
namespace history {
constexpr int kSetting = 0, kCount = 1, kRing = 2;
}

struct HistoryArgs {
  int64_t rows;
  int slots;  // of the ring, at least 2
  Rows<const int32_t> state;
};

struct AppendArgs {
  HistoryArgs history;
  Rows<const int32_t> tokens;
  Rows<const uint8_t> moves;  // every row moves if it is absent
  Rows<int32_t> out;
};

struct BanMaskArgs {
  HistoryArgs history;
  int words;
  Rows<uint32_t> out;
};

struct BanLists {
  int entries, sequences, room;
  Rows<const int32_t> tokens;        // [entries, room]
  Rows<const int32_t> keys, starts;  // [entries, sequences]
};

cudaError_t LaunchAppend(const AppendArgs& args, cudaStream_t stream);
cudaError_t LaunchNgramMask(const BanMaskArgs& args, cudaStream_t stream);
cudaError_t LaunchSequenceMask(const BanMaskArgs& args, const BanLists& lists, cudaStream_t stream);

}  // namespace jaxdecode
