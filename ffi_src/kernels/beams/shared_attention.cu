// A *tile* is 16 of the queries that one entry has for one key head, through all its beams. A block
// takes a tile, and its warps take *chunks* of slots in turn: those of the prompt, and then those
// of the tile's beams, as far as they are filled. So the prompt is read once for 16 queries.
//
// Each warp keeps a running softmax: for each query the best score, the mass and the weighted sum
// of values. The block merges those of its warps. Where several blocks split a long text, a second
// kernel merges theirs.
//
// Keys and values go from memory straight into the tensor cores' operands. The order of a head's
// features does not matter to a dot product, so each lane takes the ones that it can load at once.
#include <cmath>

#include "kernels/beams/shared_attention.h"
#include "kernels/core/launch.cuh"
#include "kernels/core/tuning.h"

namespace jaxdecode {
namespace {

constexpr int kTile = 16, kWarps = 8, kBlock = kWarps * kLanes;
constexpr int kChunkFeatures = 4096;  // of keys, and as many of values, that a warp holds
constexpr int kSpan = 64;             // features of a value that eight lanes load
constexpr float kNoScore = -1e30f;    // finite, so that two of them have a difference

// sum += a [16, 16] times b [16, 8], in the layout of mma.m16n8k16.
template <typename T>
__device__ __forceinline__ float4 Mma(uint4 a, uint32_t b0, uint32_t b1, float4 sum) {
#define JD_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)                   \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    JD_MMA("f16");
  } else {
    JD_MMA("bf16");
  }
#undef JD_MMA
  return sum;
}

template <typename T>
__device__ __forceinline__ uint32_t Pack(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

// Element `i` of each, as a pair.
__device__ __forceinline__ uint32_t Zip(uint4 low, uint4 high, int i) {
  const uint32_t a[] = {low.x, low.y, low.z, low.w}, b[] = {high.x, high.y, high.z, high.w};
  return __byte_perm(a[i / 2], b[i / 2], i % 2 ? 0x7632 : 0x5410);
}

template <typename T>
__device__ __forceinline__ uint4 LoadIf(bool wanted, const T* from) {
  return wanted ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
}

// Over the four lanes that hold one query.
template <typename Join>
__device__ __forceinline__ float OverQuad(float x, Join join) {
  x = join(x, __shfl_xor_sync(~0u, x, 1));
  return join(x, __shfl_xor_sync(~0u, x, 2));
}

template <typename T>
struct Chunk {
  const T *keys, *values;
  int size;       // slots that may be read
  uint64_t mask;  // a bit for each
  int seen[2];    // how many of them each of the lane's queries attends to
};

// A warp's running softmax. Lane `4 * g + c` holds part `c` of queries `g` and `g + 8`.
template <typename T, int kSize>
struct Running {
  static constexpr int kSlots = kChunkFeatures / kSize;

  uint4 query[2][kSize / 32];
  float best[2] = {kNoScore, kNoScore}, mass[2] = {};
  // sum[s][i] has features `64 * s + 16 * c + i` and 8 later, for one query and then the other.
  float4 sum[kSize / kSpan][8] = {};

  __device__ __forceinline__ void Add(const Chunk<T>& chunk) {
    const int g = threadIdx.x % kLanes / 4, c = threadIdx.x % 4;
    uint4 keys[kSlots / 8][kSize / 32], values[kSlots / 8][2][kSize / kSpan];
#pragma unroll
    for (int n = 0; n < kSlots / 8; ++n) {
#pragma unroll
      for (int j = 0; j < kSize / 32; ++j) {
        const int slot = 8 * n + g;
        keys[n][j] = LoadIf(slot < chunk.size, chunk.keys + slot * kSize + 32 * j + 8 * c);
      }
    }
#pragma unroll
    for (int n = 0; n < kSlots / 8; ++n) {
#pragma unroll
      for (int j = 0; j < 2 * kSize / kSpan; ++j) {
        const int slot = 8 * n + 2 * c + j % 2, feature = j / 2 * kSpan + 8 * g;
        values[n][j % 2][j / 2] = LoadIf(slot < chunk.size, chunk.values + slot * kSize + feature);
      }
    }

    float scores[2][kSlots / 4];
#pragma unroll
    for (int n = 0; n < kSlots / 8; ++n) {
      float4 dot = {};
#pragma unroll
      for (int j = 0; j < kSize / 32; ++j) {
        const uint4 a = query[0][j], b = query[1][j], key = keys[n][j];
        dot = Mma<T>({a.x, b.x, a.y, b.y}, key.x, key.y, dot);
        dot = Mma<T>({a.z, b.z, a.w, b.w}, key.z, key.w, dot);
      }
      scores[0][2 * n] = dot.x, scores[0][2 * n + 1] = dot.y;
      scores[1][2 * n] = dot.z, scores[1][2 * n + 1] = dot.w;
    }
    const float fade[] = {Weigh(chunk, 0, scores[0]), Weigh(chunk, 1, scores[1])};
    uint4 weights[kSlots / 16];
#pragma unroll
    for (int n = 0; n < kSlots / 16; ++n) {
      const float *a = scores[0] + 4 * n, *b = scores[1] + 4 * n;
      weights[n] = {Pack<T>(a[0], a[1]), Pack<T>(b[0], b[1]), Pack<T>(a[2], a[3]),
                    Pack<T>(b[2], b[3])};
    }

#pragma unroll
    for (int j = 0; j < kSize / 8; ++j) {
      const int s = j / 8, i = j % 8;
      float4& old = sum[s][i];
      float4 next = {old.x * fade[0], old.y * fade[0], old.z * fade[1], old.w * fade[1]};
#pragma unroll
      for (int n = 0; n < kSlots / 16; ++n) {
        next = Mma<T>(weights[n], Zip(values[2 * n][0][s], values[2 * n][1][s], i),
                      Zip(values[2 * n + 1][0][s], values[2 * n + 1][1][s], i), next);
      }
      // A weight of zero would not keep another beam's NaN out.
      if (chunk.seen[0] > 0) old.x = next.x, old.y = next.y;
      if (chunk.seen[1] > 0) old.z = next.z, old.w = next.w;
    }
  }

  // Turns one query's dot products into weights, and gives what its earlier ones shrink by.
  __device__ __forceinline__ float Weigh(const Chunk<T>& chunk, int q, float (&x)[kSlots / 4]) {
    const float scale = static_cast<float>(M_LOG2E) * rsqrtf(kSize);
    const int first = 2 * (threadIdx.x % 4);
    const uint64_t mask = chunk.mask >> first;
    float top = best[q];
#pragma unroll
    for (int i = 0; i < kSlots / 4; ++i) {
      const int slot = i / 2 * 8 + i % 2;
      x[i] = slot < chunk.seen[q] - first && mask >> slot & 1 ? x[i] * scale : -INFINITY;
      top = fmaxf(top, x[i]);
    }
    top = OverQuad(top, [](float a, float b) { return fmaxf(a, b); });
    const float fade = exp2f(best[q] - top);
    best[q] = top;
    mass[q] *= fade;
#pragma unroll
    for (int i = 0; i < kSlots / 4; ++i) mass[q] += x[i] = exp2f(x[i] - top);
    return fade;
  }
};

struct Tile {
  const SharedAttentionArgs& args;
  uint32_t entry;
  int head, first;  // its key head, and its first query among that head's

  __device__ int size() const { return min(kTile, args.beams * args.tokens * args.group - first); }
  __device__ int Beam(int q) const { return (first + q) / (args.tokens * args.group); }
  __device__ int Token(int q) const { return (first + q) / args.group % args.tokens; }

  // Its place among all of the entry's queries.
  __device__ int64_t Place(int q) const {
    const int position = (first + q) / args.group, member = (first + q) % args.group;
    return (int64_t{position} * args.kv_heads + head) * args.group + member;
  }
};

template <typename T, int kSize>
__device__ __forceinline__ void Attend(const Tile& tile, Running<T, kSize>& running) {
  constexpr int kSlots = Running<T, kSize>::kSlots;
  const SharedAttentionArgs& args = tile.args;
  const int lane = threadIdx.x % kLanes;
  const auto at = [&](Rows<const void> array, int64_t slot) {
    return static_cast<const T*>(array[tile.entry]) + slot * kSize;
  };

  int beam[2], seen[2];
#pragma unroll
  for (int q = 0; q < 2; ++q) {
    const int own = min(lane / 4 + 8 * q, tile.size() - 1);
    beam[q] = tile.Beam(own);
    const int start = min(args.start[tile.entry][beam[q] * args.start_step], args.own_slots);
    seen[q] = min(max(start + tile.Token(own) + 1, 0), args.own_slots);
#pragma unroll
    for (int j = 0; j < kSize / 32; ++j) {
      running.query[q][j] = LoadIf(true, at(args.query, tile.Place(own)) + 32 * j + lane % 4 * 8);
    }
  }

  const int prompt_chunks = CeilDiv(args.prompt_slots, kSlots);
  const int first_beam = tile.Beam(0), beams = tile.Beam(tile.size() - 1) - first_beam + 1;
#pragma unroll 1
  for (int i = blockIdx.y * kWarps + threadIdx.x / kLanes;; i += args.splits * kWarps) {
    Chunk<T> chunk;
    if (i < prompt_chunks) {
      const int first = i * kSlots, size = args.prompt_slots - first;
      const int64_t slot = int64_t{tile.head} * args.prompt_slots + first;
      chunk = {at(args.prompt_keys, slot), at(args.prompt_values, slot), size, 0, {size, size}};
#pragma unroll
      for (int j = lane; j < kSlots + lane; j += kLanes) {
        const bool real =
            !args.prompt_mask || (j < size && args.prompt_mask[tile.entry][first + j]);
        chunk.mask |= uint64_t{__ballot_sync(~0u, real)} << (j - lane);
      }
    } else {
      const int owner = first_beam + (i - prompt_chunks) % beams;
      const int first = (i - prompt_chunks) / beams * kSlots;
      if (!__any_sync(~0u, first < max(seen[0], seen[1]))) break;
      const int a = beam[0] == owner ? seen[0] - first : 0;
      const int b = beam[1] == owner ? seen[1] - first : 0;
      const int64_t slot = (int64_t{owner} * args.kv_heads + tile.head) * args.own_slots + first;
      const int size = __reduce_max_sync(~0u, max(a, b));
      if (size <= 0) continue;
      chunk = {at(args.keys, slot), at(args.values, slot), size, ~uint64_t{0}, {a, b}};
    }
    running.Add(chunk);
  }
}

// A query that attends to nothing gives zeros.
__device__ __forceinline__ float Mean(float sum, float mass) { return mass == 0 ? 0 : sum / mass; }

template <typename T, int kSize>
__global__ void __launch_bounds__(kBlock)
    SharedAttentionKernel(const __grid_constant__ SharedAttentionArgs args, const int tiles) {
  __shared__ float bests[kWarps][kTile], masses[kWarps][kTile], sums[kWarps][kTile][kSpan + 1];
  const int within = blockIdx.x % (tiles * args.kv_heads);
  const Tile tile{args, blockIdx.x / (tiles * args.kv_heads), within / tiles,
                  within % tiles * kTile};
  Running<T, kSize> running;
  Attend(tile, running);

  const int warp = threadIdx.x / kLanes, g = threadIdx.x % kLanes / 4, c = threadIdx.x % 4;
#pragma unroll
  for (int q = 0; q < 2; ++q) {
    const float mass = OverQuad(running.mass[q], [](float a, float b) { return a + b; });
    if (c == 0) bests[warp][g + 8 * q] = running.best[q], masses[warp][g + 8 * q] = mass;
  }
  // From here on, 16 threads take a query.
  const int q = threadIdx.x / (kBlock / kTile), part = threadIdx.x % (kBlock / kTile);
#pragma unroll
  for (int s = 0; s < kSize / kSpan; ++s) {
    if (s) __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float *a = &sums[warp][g][16 * c + i], *b = &sums[warp][g + 8][16 * c + i];
      const float4 sum = running.sum[s][i];
      a[0] = sum.x, a[8] = sum.y, b[0] = sum.z, b[8] = sum.w;
    }
    __syncthreads();
    if (q >= tile.size()) continue;
    float best = kNoScore, mass = 0, fades[kWarps];
    for (int w = 0; w < kWarps; ++w) best = fmaxf(best, bests[w][q]);
    for (int w = 0; w < kWarps; ++w) mass += masses[w][q] * (fades[w] = exp2f(bests[w][q] - best));
    const int64_t place = tile.Place(q);
    T* out = static_cast<T*>(args.out[tile.entry]) + place * kSize;
    float* partial = args.partial[tile.entry] + (place * args.splits + blockIdx.y) * (kSize + 2);
    for (int i = part; i < kSpan; i += kBlock / kTile) {
      float sum = 0;
      for (int w = 0; w < kWarps; ++w) sum += sums[w][q][i] * fades[w];
      if (args.splits == 1) {
        out[s * kSpan + i] = static_cast<T>(Mean(sum, mass));
      } else {
        partial[s * kSpan + i] = sum;
      }
    }
    if (args.splits > 1 && part == 0) partial[kSize] = best, partial[kSize + 1] = mass;
  }
}

// A block takes a query, and a thread one of its features.
template <typename T>
__global__ void MergeSplitsKernel(const SharedAttentionArgs args, const int queries) {
  const uint32_t entry = blockIdx.x / queries;
  const int64_t place = blockIdx.x % queries;
  const int size = args.head_size, stride = size + 2;
  const float* partial = args.partial[entry] + place * args.splits * stride;
  float best = kNoScore, mass = 0, sum = 0;
  for (int i = 0; i < args.splits; ++i) best = fmaxf(best, partial[i * stride + size]);
  for (int i = 0; i < args.splits; ++i, partial += stride) {
    const float fade = exp2f(partial[size] - best);
    mass += partial[size + 1] * fade;
    sum += partial[threadIdx.x] * fade;
  }
  static_cast<T*>(args.out[entry])[place * size + threadIdx.x] = static_cast<T>(Mean(sum, mass));
}

template <typename T>
cudaError_t LaunchAs(const SharedAttentionArgs& args, cudaStream_t stream) {
  const int of_head = args.beams * args.tokens * args.group, tiles = CeilDiv(of_head, kTile);
  const auto kernel =
      args.head_size == 64 ? SharedAttentionKernel<T, 64> : SharedAttentionKernel<T, 128>;
  const dim3 grid(args.rows * args.kv_heads * tiles, args.splits);
  const cudaError_t status = Launch(kernel, {grid, kBlock}, stream, args, tiles);
  if (status != cudaSuccess || args.splits == 1) return status;
  const int queries = of_head * args.kv_heads;
  const LaunchShape shape{dim3(args.rows * queries), dim3(args.head_size)};
  return Launch(MergeSplitsKernel<T>, shape, stream, args, queries);
}

}  // namespace

cudaError_t LaunchSharedAttention(const SharedAttentionArgs& args, cudaStream_t stream) {
  return args.type == FloatType::kF16 ? LaunchAs<__half>(args, stream)
                                      : LaunchAs<__nv_bfloat16>(args, stream);
}

}  // namespace jaxdecode
