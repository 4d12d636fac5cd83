// Scales rows by powers of two and splits them into float16 hi + lo: the weights once, at load, and
// the input on every call. A block takes one segment of one row.
#include "elements.cuh"
#include "launch.cuh"
#include "layout.cuh"

namespace fuseline {
namespace {

constexpr int kSegmentColumns = 16384;  // SEGMENT_COLUMNS in plan.py
constexpr int kPieceColumns = 8;
constexpr int kPiecesPerThread = 4;
constexpr int kMaxThreads = kSegmentColumns / (kPieceColumns * kPiecesPerThread);
// A scaled row's largest value lies in [2^14, 2^15): the top of float16, with room to round up.
constexpr int kTopExponent = 14;

using Halves = Packet<__half2, kPieceColumns / 2>;

// The input takes on the column scales that the weights gave up. A value times its column's scale
// is as large as its largest product, so float32 holds it whenever it would hold that product.
template <class S>
struct InputSide {
  using Real = float;
  static constexpr bool kHasLo = !S::kFast;
  Call call;

  __device__ static float apply(float value, float column_scale) { return __fmul_rn(value, column_scale); }
  __device__ static float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }
  // The floor keeps the scale a normal number, and costs nothing: hi + lo then reaches 2^-150.
  __device__ static int row_exponent(float largest) {
    return max(-126, (__float_as_int(largest) >> 23) - 127 - kTopExponent);
  }

  __device__ void store_exponent(int row, int exponent) const {
    call.input_scales[row] = power_of_two(exponent);
  }
  __device__ void store(int row, int column, int plane, const Halves& halves) const {
    uint8_t* group = input_group(call, column / S::kStepColumns, row);
    const int piece = column % kPlaneColumns / kPieceColumns;
    *reinterpret_cast<Halves*>(group + plane * kGroupPlaneBytes + swizzled_offset(row, piece)) = halves;
  }
};

// A weight over its column's scale can be as small as 2^-276, so this side works in float64.
template <class S>
struct WeightSide {
  using Real = double;
  static constexpr bool kHasLo = S::kProducts == 3;
  Layer layer;
  int first_row;

  __device__ static double apply(float value, float column_scale) {
    return value == 0.f ? 0. : value * power_of_two(-exponent_of(column_scale));
  }
  __device__ static double power_of_two(int exponent) { return __hiloint2double((exponent + 1023) << 20, 0); }
  __device__ static int exponent_of(double magnitude) { return (__double2hiint(magnitude) >> 20) - 1023; }
  __device__ static int row_exponent(double largest) {
    return max(-300, exponent_of(largest) - kTopExponent);
  }

  __device__ void store_exponent(int row, int exponent) const {
    const int first = max(-126, exponent);
    layer.feature_scales[first_row + row] = {float(power_of_two(first)),
                                             float(power_of_two(exponent - first))};
  }
  __device__ void store(int row, int column, int plane, const Halves& halves) const {
    const int feature = first_row + row;
    const WeightTile<S> tile(layer, feature / kTileFeatures);
    uint8_t* strip = tile.strip(column / S::kStepColumns, feature % kTileFeatures / kStripFeatures);
    const int fragment = plane * kFragmentsPerPlane + column % kPlaneColumns / 16;
    auto* lanes =
        reinterpret_cast<Halves*>(strip + fragment * kFragmentBytes) + feature % kStripFeatures / 2 * 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) lanes[i].values[column % 16 / 8 * 2 + feature % 2] = halves.values[i];
  }
};

struct Rows {
  Matrix matrix;
  const float* column_scales;
  int32_t* segment_exponents;
  int columns;
  int padded_columns;
};

__device__ int block_max(int value) {
  __shared__ int warp_maxima[kMaxThreads / 32];
  const int lane = threadIdx.x % 32;
  value = __reduce_max_sync(~0u, value);
  if (lane == 0) warp_maxima[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(~0u, lane < blockDim.x / 32 ? warp_maxima[lane] : value);
}

// One thread's share of a segment, with the column scales applied.
template <class Side>
struct Pieces {
  using Real = typename Side::Real;
  Real values[kPiecesPerThread][kPieceColumns];

  __device__ static int column(int piece) {
    return blockIdx.y * kSegmentColumns + (piece * blockDim.x + threadIdx.x) * kPieceColumns;
  }

  __device__ __forceinline__ explicit Pieces(const Rows& rows) {
    float loaded[kPiecesPerThread][kPieceColumns];
    with_elements(rows.matrix, [&](const auto* data) {
      load_pieces(data + blockIdx.x * rows.matrix.row_stride, rows.columns, loaded);
    });
#pragma unroll
    for (int p = 0; p < kPiecesPerThread; ++p) {
      const float* first = rows.column_scales + min(column(p), rows.padded_columns - kPieceColumns);
      const auto scales = *reinterpret_cast<const Packet<float, kPieceColumns>*>(first);
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) values[p][i] = Side::apply(loaded[p][i], scales.values[i]);
    }
  }

  // Columns past the row's end read as zero. In the usual case no branch lies between the loads.
  template <class T>
  __device__ __forceinline__ static void load_pieces(const T* row, int columns,
                                                     float (&loaded)[kPiecesPerThread][kPieceColumns]) {
    using Piece = Packet<T, kPieceColumns>;
    if (columns % kPieceColumns == 0 && is_aligned_for<Piece>(row)) {
#pragma unroll
      for (int p = 0; p < kPiecesPerThread; ++p) {
        const Piece piece = *reinterpret_cast<const Piece*>(row + min(column(p), columns - kPieceColumns));
#pragma unroll
        for (int i = 0; i < kPieceColumns; ++i)
          loaded[p][i] = column(p) < columns ? float(piece.values[i]) : 0.f;
      }
      return;
    }
#pragma unroll
    for (int p = 0; p < kPiecesPerThread; ++p) {
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i)
        loaded[p][i] = column(p) + i < columns ? float(row[column(p) + i]) : 0.f;
    }
  }

  // The row's exponent, if these were all its values. NaN does not count.
  __device__ __forceinline__ int row_exponent() const {
    Real largest = 0;
#pragma unroll
    for (const auto& piece : values) {
#pragma unroll
      for (const Real value : piece) largest = fmax(largest, fabs(value));
    }
    return Side::row_exponent(largest);
  }
};

// A second block hides the first one's latency. Its share of the registers is enough only from sm_90 on.
#if __CUDA_ARCH__ >= 900
template <class Side>
constexpr int kResidentBlocks = sizeof(typename Side::Real) == 4 ? 2 : 1;
#else
template <class Side>
constexpr int kResidentBlocks = 1;
#endif

// Only rows of several segments need this pass of their own.
template <class Side>
__global__ void __launch_bounds__(kMaxThreads, kResidentBlocks<Side>)
    find_segment_exponents(const Rows rows) {
  let_next_kernel_start();
  const int exponent = block_max(Pieces<Side>(rows).row_exponent());
  if (threadIdx.x == 0) rows.segment_exponents[int64_t{blockIdx.x} * gridDim.y + blockIdx.y] = exponent;
}

template <class S, class Side>
__global__ void __launch_bounds__(kMaxThreads, kResidentBlocks<Side>)
    split_rows(const Rows rows, const Side side) {
  let_next_kernel_start();
  const int row = blockIdx.x;
  const Pieces<Side> pieces(rows);
  int exponent = pieces.row_exponent();
  if (gridDim.y > 1) {
    wait_for_previous_kernel();
    for (int segment = threadIdx.x; segment < gridDim.y; segment += blockDim.x) {
      exponent = max(exponent, rows.segment_exponents[int64_t{row} * gridDim.y + segment]);
    }
  }
  exponent = block_max(exponent);
  if (threadIdx.x == 0 && blockIdx.y == 0) side.store_exponent(row, exponent);

  const auto factor = Side::power_of_two(-exponent);
#pragma unroll
  for (int p = 0; p < kPiecesPerThread; ++p) {
    const int column = pieces.column(p);
    if (column >= rows.padded_columns) continue;
    Halves hi, lo;
#pragma unroll
    for (int i = 0; i < kPieceColumns; i += 2) {
      const float a = pieces.values[p][i] * factor, b = pieces.values[p][i + 1] * factor;
      hi.values[i / 2] = __floats2half2_rn(a, b);
      lo.values[i / 2] =
          __floats2half2_rn(a - __low2float(hi.values[i / 2]), b - __high2float(hi.values[i / 2]));
    }
    side.store(row, column, column % S::kStepColumns / kPlaneColumns, hi);
    if constexpr (Side::kHasLo) side.store(row, column, 1, lo);
  }
}

template <class S, class Side>
cudaError_t split(const Target& target, const Layer& layer, const Matrix& matrix, int count,
                  int32_t* segment_exponents, const Side& side) {
  const Rows rows{matrix, layer.column_scales, segment_exponents, layer.in_features,
                  layer.steps * S::kStepColumns};
  const int warps = ceil_div(rows.padded_columns, 32 * kPieceColumns * kPiecesPerThread);
  Grid grid{dim3(count, ceil_div(rows.padded_columns, kSegmentColumns)), dim3(min(kMaxThreads, 32 * warps))};
  if (grid.blocks.y > 1) {
    if (cudaError_t status = launch(find_segment_exponents<Side>, target, grid, rows)) return status;
    grid.start_early = true;
  }
  return launch(split_rows<S, Side>, target, grid, rows, side);
}

}  // namespace

cudaError_t pack_weights(const Target& target, const Layer& layer, const Matrix& block, int first_row,
                         int rows, int32_t* segment_exponents) {
  return with_scheme(layer.scheme, [&]<class S>(S) {
    return split<S>(target, layer, block, rows, segment_exponents, WeightSide<S>{layer, first_row});
  });
}

cudaError_t split_input(const Target& target, const Layer& layer, const Call& call) {
  return with_scheme(layer.scheme, [&]<class S>(S) {
    return split<S>(target, layer, call.input, call.rows, call.segment_exponents, InputSide<S>{call});
  });
}

}  // namespace fuseline
