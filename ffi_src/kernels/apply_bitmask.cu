#include "kernels/apply_bitmask.h"
#include "kernels/lines.cuh"

namespace jaxdecode {
namespace {

// The mask's `count` bits from `token` on. Tokens beyond a short mask are banned.
template <int count>
__device__ uint32_t Allowed(const uint32_t* mask, int words, int token) {
  const int word = token >> 5, shift = token & 31;
  const uint32_t low = word < words ? mask[word] : 0;
  const uint32_t high = shift + count > 32 && word + 1 < words ? mask[word + 1] : 0;
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> shift) & ((1u << count) - 1);
}

// The elements of `logits` that `allowed` has a bit for, and `banned`'s elsewhere.
template <typename T>
__device__ uint4 Blend(uint4 logits, uint32_t banned, uint32_t allowed) {
  const auto blend = [&](uint32_t word, int index) {
    const uint32_t keep = sizeof(T) == 4 ? (allowed >> index & 1) * 0xffffffffu
                                         : (allowed >> 2 * index & 1) * 0xffffu |
                                               (allowed >> (2 * index + 1) & 1) * 0xffff0000u;
    return (word & keep) | (banned & ~keep);
  };
  return {blend(logits.x, 0), blend(logits.y, 1), blend(logits.z, 2), blend(logits.w, 3)};
}

// T is an unsigned integer as wide as a logit, so allowed logits keep every bit.
template <typename T>
__global__ void __launch_bounds__(lines::kBlock, 5)
    ApplyBitmaskKernel(const ApplyBitmaskArgs args, const lines::Plan plan, const T minus_inf) {
  constexpr int kPer = lines::kPerVector<T>;
  constexpr uint32_t kAll = (1u << kPer) - 1;
  lines::Piece piece;
  if (!plan.Find(piece)) return;
  const int begin = static_cast<int>(piece.begin);
  const T* in = static_cast<const T*>(args.logits[piece.line]) + begin;
  T* out = static_cast<T*>(args.out[piece.line]) + begin;
  const uint32_t* mask = args.bitmask[piece.line];
  const bool in_place = in == out, selected = args.selected.value_or(piece.line, uint8_t{1});
  if (in_place && !selected) return;

  const bool paired = lines::Misalignment(in) == lines::Misalignment(out);
  const int head = lines::ElementsToBoundary(out, lines::Boundary(piece.team));
  const lines::Cut<T> cut(piece.count(), paired ? head : piece.count());
  uint32_t allowed[lines::kInFlight] = {};
  uint4 held[lines::kInFlight] = {};
  cut.ForBody(piece.team, [&](int i, int v) {
    allowed[i] = selected ? Allowed<kPer>(mask, args.words, begin + cut.head + v * kPer) : kAll;
  });
  const auto changes = [&](int i) { return !in_place || allowed[i] != kAll; };
  cut.ForBody(piece.team, [&](int i, int v) {
    if (allowed[i] && changes(i)) held[i] = reinterpret_cast<const uint4*>(in + cut.head)[v];
  });
  const uint32_t banned = lines::Repeated(minus_inf).x;
  cut.ForBody(piece.team, [&](int i, int v) {
    if (changes(i))
      reinterpret_cast<uint4*>(out + cut.head)[v] = Blend<T>(held[i], banned, allowed[i]);
  });
  cut.ForEdges(piece.team, [&](int i) {
    if (selected && !Allowed<1>(mask, args.words, begin + i)) {
      out[i] = minus_inf;
    } else if (!in_place) {
      out[i] = in[i];
    }
  });
}

template <typename T>
cudaError_t LaunchWith(const ApplyBitmaskArgs& args, T minus_inf, cudaStream_t stream) {
  const lines::Plan plan(args.rows, args.width, sizeof(T));
  return Launch(ApplyBitmaskKernel<T>, plan.shape(), stream, args, plan, minus_inf);
}

}  // namespace

cudaError_t LaunchApplyBitmask(const ApplyBitmaskArgs& args, cudaStream_t stream) {
  if (args.type == FloatType::kF32) return LaunchWith<uint32_t>(args, 0xff800000, stream);
  return LaunchWith<uint16_t>(args, args.type == FloatType::kBF16 ? 0xff80 : 0xfc00, stream);
}

}  // namespace jaxdecode
