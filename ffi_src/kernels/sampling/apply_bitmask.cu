#include <cstring>

#include "kernels/core/lines.cuh"
#include "kernels/sampling/apply_bitmask.h"

namespace jaxdecode {
namespace {

using bitmask::kHeldWhenBusy;

// The mask's `count` bits from `token` on. Tokens beyond a short mask are banned.
template <int count>
__device__ uint32_t Allowed(const uint32_t* mask, uint32_t words, uint32_t token) {
  const uint32_t word = token >> 5, shift = token & 31;
  const uint32_t low = word < words ? mask[word] : 0;
  const uint32_t high = shift + count > 32 && word + 1 < words ? mask[word + 1] : 0;
  return __funnelshift_r(low, high, shift) & ((1u << count) - 1);
}

// The elements of `logits` that `allowed` has a bit for, and `banned` elsewhere.
template <typename T>
__device__ uint4 Blend(uint4 logits, T banned, uint32_t allowed) {
  T elements[lines::kPerVector<T>];
  memcpy(elements, &logits, sizeof logits);
#pragma unroll
  for (int i = 0; i < lines::kPerVector<T>; ++i) {
    if (!(allowed >> i & 1)) elements[i] = banned;
  }
  memcpy(&logits, elements, sizeof logits);
  return logits;
}

// T is an unsigned integer as wide as a logit, so allowed logits keep every bit. A thread takes
// `kHeld` vectors. With `kEager` it loads them without waiting to hear whether the mask needs them.
// `kPlain` says that every buffer is strided and every row is selected.
template <typename T, int kHeld, bool kEager, bool kPlain>
__global__ void __launch_bounds__(lines::kBlock)
    ApplyBitmaskKernel(const ApplyBitmaskArgs args, const T minus_inf) {
  constexpr int kPer = lines::kPerVector<T>;
  constexpr uint32_t kAll = (1u << kPer) - 1;
  const uint32_t row = lines::GridRow(), width = args.width;
  if (row >= args.rows) return;
  const T* in = static_cast<const T*>(args.logits.Part<kPlain>(row));
  T* out = static_cast<T*>(args.out.Part<kPlain>(row));
  const uint32_t* mask = args.bitmask.Part<kPlain>(row);
  const bool in_place = in == out, selected = kPlain || args.selected.value_or(row, uint8_t{1});
  if (in_place && !selected) return;

  const bool paired = lines::Misalignment(in) == lines::Misalignment(out);
  const uint32_t head =
      paired ? min(lines::ElementsToBoundary(out, lines::kSectorBytes), args.width) : width;
  const uint32_t vectors = (width - head) / kPer;
  const uint32_t first = blockIdx.x * lines::kBlock * kHeld + threadIdx.x;
  const uint4* source = reinterpret_cast<const uint4*>(in + head) + first;
  uint4* target = reinterpret_cast<uint4*>(out + head) + first;

  uint32_t allowed[kHeld] = {};
  uint4 held[kHeld] = {};
  const uint32_t unchanged = in_place ? kAll : ~0u;  // the bits of a vector that needs no store
  const auto inside = [&](int i) { return first + i * lines::kBlock < vectors; };
  const auto changes = [&](int i) { return inside(i) & (allowed[i] != unchanged); };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (kEager && inside(i)) held[i] = source[i * lines::kBlock];
    allowed[i] = Allowed<kPer>(mask, args.words, head + (first + i * lines::kBlock) * kPer) |
                 (selected ? 0 : kAll);
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (!kEager && (changes(i) & (allowed[i] != 0))) held[i] = source[i * lines::kBlock];
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (changes(i)) target[i * lines::kBlock] = Blend(held[i], minus_inf, allowed[i]);
  }

  // The elements before and after the vectors.
  const uint32_t body = vectors * kPer, lane = blockIdx.x * lines::kBlock + threadIdx.x;
#pragma unroll 1
  for (uint32_t i = lane; i < width - body; i += gridDim.x * lines::kBlock) {
    const uint32_t token = i < head ? i : i + body;
    if (selected && !Allowed<1>(mask, args.words, token)) {
      out[token] = minus_inf;
    } else if (!in_place) {
      out[token] = in[token];
    }
  }
}

template <typename T, int kHeld, bool kEager, bool kPlain>
cudaError_t LaunchAs(const ApplyBitmaskArgs& args, T minus_inf, cudaStream_t stream) {
  const int64_t pieces = CeilDiv<int64_t>(args.width, lines::kBlock * kHeld * lines::kPerVector<T>);
  return Launch(ApplyBitmaskKernel<T, kHeld, kEager, kPlain>,
                {lines::RowGrid(args.rows, pieces), dim3(lines::kBlock)}, stream, args, minus_inf);
}

template <typename T>
cudaError_t LaunchWith(const ApplyBitmaskArgs& args, T minus_inf, cudaStream_t stream) {
  const bool plain = !args.selected && args.logits.Strided(args.rows) &&
                     args.out.Strided(args.rows) && args.bitmask.Strided(args.rows);
  if (!plain) return LaunchAs<T, kHeldWhenBusy, false, false>(args, minus_inf, stream);
  // While the card has threads to spare, the time is one thread's wait for memory, not the traffic.
  const int64_t vectors = args.rows * args.width / lines::kPerVector<T>;
  if (lines::FitsAtOnce(vectors / lines::kBlock))
    return LaunchAs<T, 1, true, true>(args, minus_inf, stream);
  return LaunchAs<T, kHeldWhenBusy, false, true>(args, minus_inf, stream);
}

}  // namespace

cudaError_t LaunchApplyBitmask(const ApplyBitmaskArgs& args, cudaStream_t stream) {
  if (args.type == FloatType::kF32) return LaunchWith<uint32_t>(args, 0xff800000, stream);
  return LaunchWith<uint16_t>(args, args.type == FloatType::kBF16 ? 0xff80 : 0xfc00, stream);
}

}  // namespace jaxdecode
