// How operands lie in memory. Every kernel computes Yᵀ = W·Xᵀ: the weights are the instruction's A
// operand and come from registers, and the input is its B operand and comes from shared memory.
//
// K advances in steps of 64 columns (128 in the fast scheme). A plane is 64 columns of float16.
//
// Weights: [tile of 128 features][step][strip of 16 features][plane][16 columns][lane][16 bytes].
//   A lane's 16 bytes are its A fragment, for mma.sync and wgmma alike. The last tile holds only the
//   strips that exist. Fragment rows g and g + 8 are features 2g and 2g + 1, so that each thread
//   ends up with two neighbouring outputs.
//
// Input: [step][group of 8 rows][2 planes][8 rows][128 bytes], each row's 16-byte pieces XORed with
//   its index. That is wgmma's 128-byte swizzle and is free of bank conflicts for ldmatrix, so any
//   run of groups is loaded by one flat copy. Padding rows hold anything: they are never stored.
//
// Sums: value i of a group belongs to row 2·(lane % 4) + i % 2 and feature 2·(lane / 4) + i / 2.
#pragma once

#include "api.h"

namespace fuseline {

constexpr int kPlaneColumns = 64;
constexpr int kFragmentsPerPlane = kPlaneColumns / 16;
constexpr int kFragmentBytes = 32 * 16;
constexpr int kStripFeatures = 16;
constexpr int kTileStrips = 8;
constexpr int kTileFeatures = kTileStrips * kStripFeatures;
constexpr int kGroupRows = 8;
constexpr int kPlaneRowBytes = kPlaneColumns * 2;
constexpr int kGroupPlaneBytes = kGroupRows * kPlaneRowBytes;
constexpr int kGroupBytes = 2 * kGroupPlaneBytes;

template <class T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// A scheme lists the products of one step as (weight plane, input plane). Tensor cores truncate to
// the accumulator's magnitude, so the small products go first.
template <SchemeId kId>
struct Scheme {
  static constexpr bool kFast = kId == SchemeId::kFast;
  static constexpr int kStepColumns = kFast ? 2 * kPlaneColumns : kPlaneColumns;
  static constexpr int kWeightPlanes = kId == SchemeId::kHalfWeights ? 1 : 2;
  static constexpr int kProducts = kId == SchemeId::kSplit ? 3 : 2;
  static constexpr int kFragments = kWeightPlanes * kFragmentsPerPlane;
  static constexpr int kStripBytes = kFragments * kFragmentBytes;

  // Plane 0 is hi and plane 1 is lo; in the fast scheme both are hi, of successive columns.
  __device__ static constexpr int weight_plane(int product) { return kWeightPlanes == 2 && product == 1; }
  __device__ static constexpr int input_plane(int product) { return kFast ? product == 1 : product == 0; }
};

template <class Function>
cudaError_t with_scheme(SchemeId id, Function function) {
  switch (id) {
    case SchemeId::kSplit:
      return function(Scheme<SchemeId::kSplit>{});
    case SchemeId::kHalfWeights:
      return function(Scheme<SchemeId::kHalfWeights>{});
    case SchemeId::kFast:
      return function(Scheme<SchemeId::kFast>{});
  }
  return cudaErrorInvalidValue;
}

__host__ __device__ inline int padded_features(const Layer& layer) {
  return ceil_div(layer.out_features, kStripFeatures) * kStripFeatures;
}

__host__ __device__ inline int feature_tiles(const Layer& layer) {
  return ceil_div(layer.out_features, kTileFeatures);
}

// One tile's weights. A tile past the layer's end has no strips.
template <class S>
struct WeightTile {
  uint8_t* first;
  int strips;

  __device__ WeightTile(const Layer& layer, int tile)
      : first(layer.weights + int64_t{tile} * layer.steps * (kTileStrips * S::kStripBytes)),
        strips(max(0, min(kTileStrips, padded_features(layer) / kStripFeatures - tile * kTileStrips))) {}

  __device__ int step_bytes() const { return strips * S::kStripBytes; }
  __device__ uint8_t* strip(int step, int index) const {
    return first + int64_t{step} * step_bytes() + index * S::kStripBytes;
  }
};

__device__ inline int64_t input_step_bytes(const Call& call) {
  return int64_t{call.padded_rows} * (kGroupBytes / kGroupRows);
}

__device__ inline uint8_t* input_group(const Call& call, int step, int row) {
  return call.split_input + step * input_step_bytes(call) + int64_t{row / kGroupRows} * kGroupBytes;
}

// Where 8 columns of a row lie within their group's plane.
__device__ inline int swizzled_offset(int row, int piece) {
  return row % kGroupRows * kPlaneRowBytes + (piece ^ row % kGroupRows) * 16;
}

}  // namespace fuseline
