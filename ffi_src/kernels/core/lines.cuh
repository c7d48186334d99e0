// Writing lines of elements at memory speed, whatever their length and alignment.
//
// A line is a stretch of consecutive elements, such as a row. It is cut into pieces, and a crew of
// 1 to 256 neighbouring threads writes each piece. The aligned body of a piece goes in 16-byte
// vectors, a few to a thread, and its ragged edges an element at a time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/launch.cuh"
#include "kernels/core/tuning.h"

namespace jaxdecode::lines {

constexpr int kVectorBytes = sizeof(uint4);
constexpr int kSectorBytes = 32;  // two warps should not share one of memory's sectors

template <typename T>
constexpr int kPerVector = kVectorBytes / sizeof(T);

// Calls `use` with a value of an unsigned type of that size.
template <typename Use>
__host__ cudaError_t WithElementBytes(int64_t bytes, Use use) {
  if (bytes == 1) return use(uint8_t{});
  if (bytes == 2) return use(uint16_t{});
  if (bytes == 4) return use(uint32_t{});
  if (bytes == 8) return use(uint64_t{});
  return bytes == 16 ? use(uint4{}) : cudaErrorInvalidValue;
}

template <typename T>
__host__ __device__ T Clamp(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

struct Crew {
  int lane;
  int size;
};

// Elements [begin, end) of a line.
struct Piece {
  Crew crew;
  int64_t line;
  int64_t begin;
  int64_t end;

  __device__ int count() const { return static_cast<int>(end - begin); }

  // Where the line's element `index` is in the piece, clamped to the piece.
  __device__ int Locate(int64_t index) const {
    return static_cast<int>(Clamp(index, begin, end) - begin);
  }
};

// The share of `count` lines of `width` elements among a grid's crews. Neither may be 0.
class Plan {
 public:
  Plan(int64_t count, int64_t width, int element_bytes) : count_(count), width_(width) {
    const int64_t vectors = CeilDiv<int64_t>(width * element_bytes, kVectorBytes);
    // Eight lanes fill a cache line, so a crew reaches that size before its threads take more.
    const int64_t wanted =
        std::max(CeilDiv<int64_t>(vectors, kInFlight), std::min<int64_t>(vectors, 8));
    while ((1 << crew_log2_) < std::min<int64_t>(wanted, kBlock)) ++crew_log2_;
    piece_ = (kInFlight * kVectorBytes << crew_log2_) / element_bytes;
    pieces_ = CeilDiv<int64_t>(width, piece_);
  }

  LaunchShape shape() const {
    const int64_t blocks = CeilDiv<int64_t>(count_ * pieces_, kBlock >> crew_log2_);
    return {dim3(static_cast<unsigned>(blocks)), dim3(kBlock)};
  }

  // Finds this thread's piece, if it has one.
  __device__ bool Find(Piece& piece) const {
    const int size = 1 << crew_log2_;
    const int64_t index = (int64_t{blockIdx.x} * kBlock + threadIdx.x) >> crew_log2_;
    piece.crew = {static_cast<int>(threadIdx.x) & (size - 1), size};
    piece.line = pieces_ == 1 ? index : index / pieces_;
    piece.begin = (index - piece.line * pieces_) * piece_;
    piece.end = piece.begin + piece_ < width_ ? piece.begin + piece_ : width_;
    return piece.line < count_;
  }

 private:
  int64_t count_, width_, pieces_;
  int piece_, crew_log2_ = 0;
};

// A grid with `pieces` blocks along x for each of `rows` rows, in which a block finds its place
// without dividing. The last few blocks may have no row.
inline dim3 RowGrid(int64_t rows, int64_t pieces) {
  const int64_t layers = CeilDiv<int64_t>(rows, 65535);
  return dim3(static_cast<unsigned>(pieces), static_cast<unsigned>(CeilDiv(rows, layers)),
              static_cast<unsigned>(layers));
}

__device__ inline uint32_t GridRow() { return blockIdx.z * gridDim.y + blockIdx.y; }

// Whether so many blocks all run at once, with room to spare.
inline bool FitsAtOnce(int64_t blocks) {
  return blocks <= kBlocksAtOnce * DeviceAttribute(cudaDevAttrMultiProcessorCount);
}

__device__ inline int Misalignment(const void* address, int boundary = kVectorBytes) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address)) & (boundary - 1);
}

// The number of elements from `address` to the next multiple of `boundary` bytes.
template <typename T>
__device__ int ElementsToBoundary(const T* address, int boundary = kVectorBytes) {
  return (-Misalignment(address, boundary) & (boundary - 1)) / static_cast<int>(sizeof(T));
}

// A piece's `count` elements as a head, a body of whole vectors and a tail.
template <typename T>
struct Cut {
  int count;
  int head;
  int vectors;

  // The tail gets at least `spare_bytes`, unless there is no body.
  __device__ Cut(int count, int wanted_head, int spare_bytes = 0)
      : count(count), head(wanted_head < count ? wanted_head : count) {
    const int bytes = (count - head) * static_cast<int>(sizeof(T)) - spare_bytes;
    vectors = bytes > 0 ? bytes / kVectorBytes : 0;
  }

  // Calls `visit(register, vector)` for each of this thread's vectors.
  template <typename Visit>
  __device__ void ForBody(Crew crew, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int vector = crew.lane + i * crew.size;
      if (vector < vectors) visit(i, vector);
    }
  }

  // Calls `visit(element)` for each of this thread's elements in the head and the tail.
  template <typename Visit>
  __device__ void ForEdges(Crew crew, Visit visit) const {
    const int body = vectors * kPerVector<T>;
#pragma unroll 1
    for (int i = crew.lane; i < count - body; i += crew.size) visit(i < head ? i : i + body);
  }
};

// Where a crew's body starts.
__device__ inline int Boundary(Crew crew) { return crew.size > 32 ? kSectorBytes : kVectorBytes; }

template <typename T>
__device__ uint4 Repeated(T value) {
  if constexpr (sizeof(T) == 16) {
    return value;
  } else {
    const uint64_t word = value * (~uint64_t{0} / static_cast<T>(~T{0}));
    const uint32_t low = static_cast<uint32_t>(word), high = static_cast<uint32_t>(word >> 32);
    return {low, high, low, high};
  }
}

// The 16 bytes that start `skew` bytes into `a` and run on into `b`.
__device__ inline uint4 Straddle(uint4 a, uint4 b, int skew) {
  if (skew & 8) a = {a.z, a.w, b.x, b.y}, b = {b.z, b.w, 0, 0};
  if (skew & 4) a = {a.y, a.z, a.w, b.x}, b.x = b.y;
  const auto join = [&](uint32_t low, uint32_t high) {
    return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> (skew & 3) * 8);
  };
  return {join(a.x, a.y), join(a.y, a.z), join(a.z, a.w), join(a.w, b.x)};
}

// `count` is at most a piece's length, here and in Copy.
template <typename T>
__device__ void Fill(Crew crew, T* to, T value, int count) {
  if (count == 0) return;
  const Cut<T> cut(count, ElementsToBoundary(to, Boundary(crew)));
  const uint4 pattern = Repeated(value);
  cut.ForBody(crew, [&](int, int v) { reinterpret_cast<uint4*>(to + cut.head)[v] = pattern; });
  cut.ForEdges(crew, [&](int i) { to[i] = value; });
}

template <typename T>
__device__ void Copy(Crew crew, T* to, const T* from, int count) {
  constexpr int kBytes = sizeof(T);
  int head = ElementsToBoundary(to, Boundary(crew));
  // Aligned loads reach before and after a skewed body. Longer edges keep them inside the source.
  const int skew = (Misalignment(from) + head * kBytes) % kVectorBytes;
  if (head * kBytes < skew) head += Boundary(crew) / kBytes;
  const Cut<T> cut(count, head, skew ? kVectorBytes - skew : 0);

  const auto* source = reinterpret_cast<const uint4*>(from + cut.head - skew / kBytes);
  auto* target = reinterpret_cast<uint4*>(to + cut.head);
  uint4 held[kInFlight] = {};
  cut.ForBody(crew, [&](int i, int v) { held[i] = source[v]; });
  if (skew) {
    // The next vector is another lane's, so it costs no second trip to memory.
    cut.ForBody(crew, [&](int i, int v) { held[i] = Straddle(held[i], source[v + 1], skew); });
  }
  cut.ForBody(crew, [&](int i, int v) { target[v] = held[i]; });
  cut.ForEdges(crew, [&](int i) { to[i] = from[i]; });
}

// Fills a piece's `count` elements but for those from `begin` to `end`.
template <typename T>
__device__ void FillAround(Crew crew, T* to, T value, int count, int begin, int end) {
  Fill(crew, to, value, begin);
  Fill(crew, to + end, value, count - end);
}

}  // namespace jaxdecode::lines
