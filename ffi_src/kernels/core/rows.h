// How a kernel finds a row's part of a buffer. Rows may share one, so nothing is broadcast.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <type_traits>

namespace jaxdecode {

enum class FloatType { kF32, kBF16, kF16 };

// Row r uses part (r / repeat % count) * step of the buffer.
struct RowMap {
  uint32_t repeat = 1;
  uint32_t count = 1;
  uint32_t step = 0;

  __host__ __device__ int64_t operator()(uint32_t row) const {
    // The usual maps, shared and one to one, need no division.
    if (count == 1) row = 0;
    if (row != 0 && (repeat != 1 || row >= count)) row = row / repeat % count;
    return int64_t{row} * step;
  }
};

template <typename T>
struct Rows {
  T* data = nullptr;
  int64_t row_bytes = 0;
  RowMap map;

  __host__ __device__ explicit operator bool() const { return data != nullptr; }

  __host__ __device__ T* operator[](uint32_t row) const {
    using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    return reinterpret_cast<T*>(reinterpret_cast<Byte*>(data) + map(row) * row_bytes);
  }

  // Whether the parts of so many rows are evenly spaced, as they are if all rows share one.
  bool Strided(int64_t rows) const {
    return map.count == 1 || (map.repeat == 1 && map.count >= rows);
  }

  // The row's part, with no branch if `kStrided`, for threads with so little to do that one shows.
  template <bool kStrided>
  __host__ __device__ T* Part(uint32_t row) const {
    Rows rows = *this;
    if (kStrided) rows.map = {1, UINT32_MAX, map.count == 1 ? 0 : map.step};
    return rows[row & INT32_MAX];  // no row is larger, and the compiler can now drop the modulo
  }

  // The row's scalar, or `absent` for an operand that was not given.
  template <typename U>
  __host__ __device__ U value_or(uint32_t row, U absent) const {
    return data ? *(*this)[row] : absent;
  }
};

}  // namespace jaxdecode
