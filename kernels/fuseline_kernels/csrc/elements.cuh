// Reading and writing a caller's matrices, in any of the three types and at any alignment.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "api.h"

namespace fuseline {

// Calls `function` with the matrix's data as a typed pointer.
#pragma nv_exec_check_disable
template <class Function>
__host__ __device__ __forceinline__ auto with_elements(const Matrix& matrix, Function function) {
  if (matrix.dtype == DataType::kFloat32) return function(static_cast<float*>(matrix.data));
  if (matrix.dtype == DataType::kFloat16) return function(static_cast<__half*>(matrix.data));
  return function(static_cast<__nv_bfloat16*>(matrix.data));
}

// Elements that move together, up to 16 bytes an instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Packet {
  T values[kCount];
};

template <class Packet>
__device__ __forceinline__ bool is_aligned_for(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % alignof(Packet) == 0;
}

// Columns past the row's end read as zero.
template <class T, int kCount>
__device__ __forceinline__ void load_columns(const T* row, int column, int columns, float (&values)[kCount]) {
  using Whole = Packet<T, kCount>;
  if (column + kCount <= columns && is_aligned_for<Whole>(row + column)) {
    const Whole packet = *reinterpret_cast<const Whole*>(row + column);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = static_cast<float>(packet.values[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = column + i < columns ? static_cast<float>(row[column + i]) : 0.f;
  }
}

}  // namespace fuseline
