#include "kernels/copies/masks.h"
#include "kernels/core/lines.cuh"

namespace jaxdecode {
namespace {

__global__ void __launch_bounds__(lines::kBlock)
    AttentionMaskKernel(const AttentionMaskArgs args, const lines::Plan plan) {
  lines::Piece piece;
  if (!plan.Find(piece)) return;
  const int32_t* tokens = args.tokens[piece.line] + piece.begin;
  uint8_t* out = args.out[piece.line] + piece.begin;
  const int32_t pad_id = *args.pad_id[piece.line];

  // The body follows the tokens' alignment, since they are most of the traffic.
  const lines::Cut<int32_t> cut(piece.count(), lines::ElementsToBoundary(tokens));
  uint4 held[lines::kInFlight] = {};
  cut.ForBody(piece.crew, [&](int i, int v) {
    held[i] = reinterpret_cast<const uint4*>(tokens + cut.head)[v];
  });
  cut.ForBody(piece.crew, [&](int i, int v) {
    const auto attend = [&](uint32_t token) -> uint32_t {
      return token != static_cast<uint32_t>(pad_id);
    };
    const uint32_t four = attend(held[i].x) | attend(held[i].y) << 8 | attend(held[i].z) << 16 |
                          attend(held[i].w) << 24;
    uint8_t* to = out + cut.head + 4 * v;
    if (lines::Misalignment(to, 4) == 0) {
      *reinterpret_cast<uint32_t*>(to) = four;
    } else {
      for (int j = 0; j < 4; ++j) to[j] = static_cast<uint8_t>(four >> 8 * j);
    }
  });
  cut.ForEdges(piece.crew, [&](int i) { out[i] = tokens[i] != pad_id; });
}

__global__ void __launch_bounds__(lines::kBlock)
    TokenMaskKernel(const TokenMaskArgs args, const lines::Plan plan) {
  lines::Piece piece;
  if (!plan.Find(piece)) return;
  const int64_t length = lines::Clamp<int64_t>(*args.lengths[piece.line], 0, args.window);
  const int begin = piece.Locate(args.pad_left ? 0 : length);
  const int end = piece.Locate(args.pad_left ? args.window - length : args.window);
  uint8_t* out = args.out[piece.line] + piece.begin;
  lines::Fill(piece.crew, out + begin, uint8_t{0}, end - begin);
  lines::FillAround(piece.crew, out, uint8_t{1}, piece.count(), begin, end);
}

}  // namespace

cudaError_t LaunchAttentionMask(const AttentionMaskArgs& args, cudaStream_t stream) {
  if (args.width == 0) return cudaSuccess;
  const lines::Plan plan(args.rows, args.width, sizeof(int32_t));
  return Launch(AttentionMaskKernel, plan.shape(), stream, args, plan);
}

cudaError_t LaunchTokenMask(const TokenMaskArgs& args, cudaStream_t stream) {
  if (args.width == 0) return cudaSuccess;
  const lines::Plan plan(args.rows, args.width, sizeof(uint8_t));
  return Launch(TokenMaskKernel, plan.shape(), stream, args, plan);
}

}  // namespace jaxdecode
