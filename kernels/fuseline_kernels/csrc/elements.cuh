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

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

}  // namespace fuseline
