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
    if (count == 1) return 0;
    if (repeat != 1) row /= repeat;
    if (row >= count) row %= count;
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

  // The row's scalar, or `absent` for an operand that was not given.
  template <typename U>
  __host__ __device__ U value_or(uint32_t row, U absent) const {
    return data ? *(*this)[row] : absent;
  }
};

}  // namespace jaxdecode
