// Scales rows by powers of two and splits them into float16 hi + lo: the weights once, at load, and
// the input on every call. A block takes one segment of one row.
#include "elements.cuh"
#include "launch.cuh"
#include "layout.cuh"
#include "scaling.cuh"

namespace fuseline {
namespace {

constexpr int kSegmentColumns = 16384;  // SEGMENT_COLUMNS in plan.py
constexpr int kPieceColumns = 8;
constexpr int kPiecesPerThread = 2;
constexpr int kMaxThreads = kSegmentColumns / (kPieceColumns * kPiecesPerThread);

using Halves = Packet<__half2, kPieceColumns / 2>;

// The input takes on the column scales that the weights gave up.
template <class S>
struct InputSink {
  static constexpr int kColumnSign = 1;
  static constexpr bool kHasLo = !S::kFast;
  Call call;

  __device__ void store_exponent(int row, int exponent) const { call.input_exponents[row] = exponent; }
  __device__ void store(int row, int column, int plane, const Halves& halves) const {
    uint8_t* group = input_group(call, column / S::kStepColumns, row);
    const int piece = column % kPlaneColumns / kPieceColumns;
    *reinterpret_cast<Halves*>(group + plane * kGroupPlaneBytes + swizzled_offset(row, piece)) = halves;
  }
};

template <class S>
struct WeightSink {
  static constexpr int kColumnSign = -1;
  static constexpr bool kHasLo = S::kProducts == 3;
  Layer layer;
  int first_row;

  __device__ void store_exponent(int row, int exponent) const { layer.row_exponents[first_row + row] = exponent; }
  __device__ void store(int row, int column, int plane, const Halves& halves) const {
    const int feature = first_row + row;
    const WeightTile<S> tile(layer, feature / kTileFeatures);
    uint8_t* strip = tile.strip(column / S::kStepColumns, feature % kTileFeatures / kStripFeatures);
    const int fragment = plane * kFragmentsPerPlane + column % kPlaneColumns / 16;
    auto* lanes = reinterpret_cast<Halves*>(strip + fragment * kFragmentBytes) + feature % kStripFeatures / 2 * 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) lanes[i].values[column % 16 / 8 * 2 + feature % 2] = halves.values[i];
  }
};

struct Rows {
  Matrix matrix;
  const int16_t* column_exponents;
  int32_t* segment_maxima;
  int columns;
  int padded_columns;
};

__device__ int block_max(int value) {
  __shared__ int warp_maxima[kMaxThreads / 32];
  const int lane = threadIdx.x % 32;
  value = __reduce_max_sync(~0u, value);
  if (lane == 0) warp_maxima[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(~0u, lane < blockDim.x / 32 ? warp_maxima[lane] : kZeroExponent);
}

// One thread's share of a segment.
template <int kColumnSign>
struct Pieces {
  float values[kPiecesPerThread][kPieceColumns] = {};
  Packet<int16_t, kPieceColumns> exponents[kPiecesPerThread] = {};

  __device__ static int column(int piece) {
    return blockIdx.y * kSegmentColumns + (piece * blockDim.x + threadIdx.x) * kPieceColumns;
  }

  __device__ explicit Pieces(const Rows& rows) {
    with_elements(rows.matrix, [&](const auto* data) {
#pragma unroll
      for (int p = 0; p < kPiecesPerThread; ++p) {
        if (column(p) >= rows.padded_columns) continue;
        load_columns(data + blockIdx.x * rows.matrix.row_stride, column(p), rows.columns, values[p]);
        exponents[p] = *reinterpret_cast<const Packet<int16_t, kPieceColumns>*>(rows.column_exponents + column(p));
      }
    });
  }

  __device__ int column_exponent(int piece, int i) const { return kColumnSign * exponents[piece].values[i]; }

  __device__ int largest_exponent() const {
    int largest = kZeroExponent;
#pragma unroll
    for (int p = 0; p < kPiecesPerThread; ++p) {
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) largest = max(largest, exponent_of(values[p][i]) + column_exponent(p, i));
    }
    return largest;
  }
};

// Only rows of several segments need this pass of their own.
template <int kColumnSign>
__global__ void __launch_bounds__(kMaxThreads) find_segment_maxima(const Rows rows) {
  const int largest = block_max(Pieces<kColumnSign>(rows).largest_exponent());
  if (threadIdx.x == 0) rows.segment_maxima[int64_t{blockIdx.x} * gridDim.y + blockIdx.y] = largest;
}

template <class S, class Sink>
__global__ void __launch_bounds__(kMaxThreads) split_rows(const Rows rows, const Sink sink) {
  let_next_kernel_start();
  const int row = blockIdx.x;
  const Pieces<Sink::kColumnSign> pieces(rows);
  int largest = kZeroExponent;
  if (gridDim.y == 1) {
    largest = pieces.largest_exponent();
  } else {
    for (int segment = threadIdx.x; segment < gridDim.y; segment += blockDim.x) {
      largest = max(largest, rows.segment_maxima[int64_t{row} * gridDim.y + segment]);
    }
  }
  const int row_exponent = block_max(largest) - kTopExponent;
  if (threadIdx.x == 0 && blockIdx.y == 0) sink.store_exponent(row, row_exponent);

#pragma unroll
  for (int p = 0; p < kPiecesPerThread; ++p) {
    const int column = pieces.column(p);
    if (column >= rows.padded_columns) continue;
    Halves hi, lo;
#pragma unroll
    for (int i = 0; i < kPieceColumns; i += 2) {
      const float a = scale(pieces.values[p][i], pieces.column_exponent(p, i) - row_exponent);
      const float b = scale(pieces.values[p][i + 1], pieces.column_exponent(p, i + 1) - row_exponent);
      hi.values[i / 2] = __floats2half2_rn(a, b);
      lo.values[i / 2] = __floats2half2_rn(a - __low2float(hi.values[i / 2]), b - __high2float(hi.values[i / 2]));
    }
    sink.store(row, column, column % S::kStepColumns / kPlaneColumns, hi);
    if constexpr (Sink::kHasLo) sink.store(row, column, 1, lo);
  }
}

template <class S, class Sink>
cudaError_t split(const Target& target, const Layer& layer, const Matrix& matrix, int count,
                  int32_t* segment_maxima, const Sink& sink) {
  const Rows rows{matrix, layer.column_exponents, segment_maxima, layer.in_features, layer.steps * S::kStepColumns};
  const int warps = ceil_div(rows.padded_columns, 32 * kPieceColumns * kPiecesPerThread);
  const Grid grid{dim3(count, ceil_div(rows.padded_columns, kSegmentColumns)), dim3(min(kMaxThreads, 32 * warps))};
  if (grid.blocks.y > 1) {
    if (cudaError_t status = launch(find_segment_maxima<Sink::kColumnSign>, target, grid, rows)) return status;
  }
  return launch(split_rows<S, Sink>, target, grid, rows, sink);
}

}  // namespace

cudaError_t pack_weights(const Target& target, const Layer& layer, const Matrix& block, int first_row, int rows,
                         int32_t* segment_maxima) {
  return with_scheme(layer.scheme, [&]<class S>(S) {
    return split<S>(target, layer, block, rows, segment_maxima, WeightSink<S>{layer, first_row});
  });
}

cudaError_t split_input(const Target& target, const Layer& layer, const Call& call) {
  return with_scheme(layer.scheme, [&]<class S>(S) {
    return split<S>(target, layer, call.input, call.rows, call.segment_maxima, InputSink<S>{call});
  });
}

}  // namespace fuseline
