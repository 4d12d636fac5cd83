// What the Python binding (native.py) passes to the launchers. Pointers are device memory.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace fuseline {

enum class DataType : int32_t { kFloat32, kFloat16, kBfloat16 };
enum class SchemeId : int32_t { kSplit, kHalfWeights, kFast };

constexpr int kMaxInstructions = 320;  // MAX_INSTRUCTIONS in program.py

struct Matrix {
  void* data;
  int64_t row_stride;  // in elements; a row is contiguous
  DataType dtype;
};

struct Layer {
  uint8_t* weights;            // see layout.cuh
  const float* column_scales;  // a power of two, or zero, for each padded column
  float2* feature_scales;      // two factors for each padded feature: one could underflow
  const float* bias;           // may be null
  const float* vectors;        // [vector][out_features]
  int32_t instructions;
  int32_t out_features;
  int32_t in_features;
  int32_t steps;
  SchemeId scheme;
  uint2 program[kMaxInstructions];  // see epilogue.cuh; as a parameter, it is read like a constant
};

// One pass of some rows through a layer, as plan.py laid it out.
struct Call {
  Matrix input;
  Matrix output;
  uint8_t* split_input;        // see layout.cuh
  float* input_scales;         // one for each padded row
  int32_t* segment_exponents;  // [rows][segments]
  float* partials;             // [spans][rows][padded features], where K is split
  int32_t rows;
  int32_t padded_rows;
  int32_t tile_rows;
  int32_t span_steps;
  int32_t wgmma;
};

struct Target {
  cudaStream_t stream;
  int32_t device;
  int32_t processors;
  int32_t major;
};

cudaError_t pack_weights(const Target&, const Layer&, const Matrix& block, int first_row, int rows,
                         int32_t* segment_exponents);
cudaError_t split_input(const Target&, const Layer&, const Call&);
cudaError_t linear_sm80(const Target&, const Layer&, const Call&);
cudaError_t linear_sm90(const Target&, const Layer&, const Call&);
cudaError_t reduce_spans(const Target&, const Layer&, const Call&, int spans);
cudaError_t matvec(const Target&, const Matrix& a, const float* v, const Matrix& out, int rows, int columns,
                   int span_columns, double* partials);
cudaError_t top_k(const Target&, const float* scores, int rows, int columns, int k, int segments,
                  uint64_t* candidates, float* values, int64_t* indices);

}  // namespace fuseline
