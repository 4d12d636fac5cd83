// Takes vectors into a table's form and out of it: its rows, and the queries. A warp takes one vector.
// Rows and queries are rounded alike, so a row is at distance 0 from the vector that it was made of.

#include "launch.cuh"
#include "splitting.cuh"
#include "table.cuh"

namespace fuseline {
namespace {

constexpr int kWarps = 4;
// A squared norm gives up this share, for the rounding of a distance and of the screen's own arithmetic.
constexpr double kNormSlack = 0x1p-19;
// The product of two factors may underflow, and take a score of up to 2^-105 with it.
constexpr double kUnderflowSlack = 0x1p-100;

__device__ int vector_index() { return blockIdx.x * kWarps + threadIdx.x / 32; }

template <class Visit>
__device__ __forceinline__ void for_each_piece(int columns, Visit visit) {
  for (int column = threadIdx.x % 32 * kPieceColumns; column < columns; column += 32 * kPieceColumns)
    visit(column);
}

struct Summary {
  float scale;
  float norm;      // of hi
  double squares;  // of hi + lo. NaN if the vector is not finite

  __device__ double factor(Metric metric) const {
    return metric != Metric::kCosine ? scale : squares == 0. ? 0. : rsqrt(squares);
  }
  __device__ double squared_norm(Metric metric) const {
    return metric == Metric::kL2 ? squares * scale * scale * (1 - kNormSlack) : 0.;
  }
};

// Rounds a vector to `dtype` and splits it. Calls store(column, hi, lo, hi + lo, scale) for its pieces.
template <class Store>
__device__ __forceinline__ Summary split_vector(const Matrix& matrix, int row, int width, int padded_width,
                                                DataType dtype, Store store) {
  Piece piece[1];
  const auto load = [&](int column) {
    with_elements(matrix, [&](const auto* data) {
      load_pieces(piece, data + row * matrix.row_stride, width, 0.f, [&](int) { return column; });
    });
    with_elements(Matrix{.dtype = dtype}, [&]<class T>(T*) {
#pragma unroll
      for (float& value : piece[0]) value = T(value);
    });
  };
  float largest = 0.f;
  for_each_piece(width, [&](int column) {
    load(column);
#pragma unroll
    for (const float value : piece[0]) largest = fmaxf(largest, fabsf(value));
  });
  const int exponent = __reduce_max_sync(~0u, float_row_exponent(largest));
  const float scale = float_power_of_two(exponent), factor = float_power_of_two(-exponent);
  float hi_squares = 0.f;
  double squares = 0.;
  for_each_piece(padded_width, [&](int column) {
    load(column);
    Halves hi, lo;
    Piece kept;
#pragma unroll
    for (int i = 0; i < kPieceColumns; i += 2) {
      const float2 high =
          split_pair(piece[0][i] * factor, piece[0][i + 1] * factor, hi.values[i / 2], lo.values[i / 2]);
      const float2 low = __half22float2(lo.values[i / 2]);
      kept[i] = high.x + low.x, kept[i + 1] = high.y + low.y;
      hi_squares += high.x * high.x + high.y * high.y;
      squares += double{kept[i]} * kept[i] + double{kept[i + 1]} * kept[i + 1];
    }
    store(column, hi, lo, kept, scale);
  });
  hi_squares = warp_sum(hi_squares);
  return {scale, hi_squares == 0.f ? 0.f : hi_squares * __frsqrt_rn(hi_squares), warp_sum(squares)};
}

__device__ __forceinline__ __half2& word_of(uint8_t* piece, int part, int pair) {
  return *reinterpret_cast<__half2*>(piece + part * kWholePlaneBytes + 16 * pair);
}

// The kernels that change a table let no other start early, since a screen reads its rows at once.
__global__ void __launch_bounds__(32 * kWarps) write_to_slots(const Table table, const TableRows rows) {
  wait_for_previous_kernel();
  for (int64_t word = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; word < rows.word_count;
       word += int64_t{gridDim.x} * blockDim.x) {
    table.heap[rows.first_word + word] = rows.words[word];
  }
  const int row = vector_index();
  if (row >= rows.count) return;
  const int slot = rows.slots[row];
  for (int64_t column = threadIdx.x % 32; column < table.columns; column += 32) {
    table.cells[column * table.capacity + slot] = rows.cells[column * rows.count + row];
  }
  uint8_t* tile = table.tiles[slot / kTileFeatures];
  const Summary summary =
      split_vector(rows.vectors, row, table.width, table.planes * kPlaneColumns, table.dtype,
                   [&](int column, const Halves& hi, const Halves& lo, const Piece&, float) {
                     uint8_t* piece = vector_piece(table, tile, slot, column);
#pragma unroll
                     for (int i = 0; i < 4; ++i) {
                       word_of(piece, 0, i) = hi.values[i];
                       if (table.parts == 2) word_of(piece, 1, i) = lo.values[i];
                     }
                   });
  if (threadIdx.x % 32) return;
  const float offset = __double2float_ru(kUnderflowSlack - summary.squared_norm(table.metric));
  table.terms[slot] = {static_cast<float>(summary.factor(table.metric)), offset, summary.norm, summary.scale};
}

__global__ void __launch_bounds__(32 * kWarps) move_to_slots(const Table table, const TableRows rows) {
  wait_for_previous_kernel();
  const int row = vector_index();
  if (row >= rows.count) return;
  const int slot = rows.slots[row], source = rows.sources[row];
  for (int64_t column = threadIdx.x % 32; column < table.columns; column += 32) {
    table.cells[column * table.capacity + slot] = table.cells[column * table.capacity + source];
  }
  if (threadIdx.x % 32 == 0) table.terms[slot] = table.terms[source];
  for_each_piece(table.planes * kPlaneColumns, [&](int column) {
    uint8_t* to = vector_piece(table, table.tiles[slot / kTileFeatures], slot, column);
    uint8_t* from = vector_piece(table, table.tiles[source / kTileFeatures], source, column);
    for (int i = 0; i < 4 * table.parts; ++i) word_of(to, i / 4, i % 4) = word_of(from, i / 4, i % 4);
  });
}

__global__ void __launch_bounds__(32 * kWarps) read_from_slots(const Table table, const TableRows rows) {
  wait_for_previous_kernel();
  const int row = vector_index();
  if (row >= rows.count) return;
  const int slot = rows.slots[row];
  for (int column = threadIdx.x % 32; column < table.width; column += 32) {
    uint8_t* piece = vector_piece(table, table.tiles[slot / kTileFeatures], slot, column);
    float value = 0.f;
    for (int part = 0; part < table.parts; ++part) {
      value += __half2float(reinterpret_cast<__half*>(&word_of(piece, part, column % 8 / 2))[column % 2]);
    }
    with_elements(rows.vectors, [&]<class T>(T* data) {
      data[row * rows.vectors.row_stride + column] = T(value * table.terms[slot].scale);
    });
  }
}

__global__ void __launch_bounds__(32 * kWarps) split_query(const Table table, const Search s) {
  follow_previous_kernel();
  const int row = vector_index(), padded_width = padded_query_width(table);
  if (row >= s.survivors.rows) return;
  const bool l2 = table.metric == Metric::kL2;
  const Summary summary = split_vector(
      s.queries, row, table.width, padded_width, DataType::kFloat32,
      [&](int column, const Halves& hi, const Halves&, const Piece& kept, float scale) {
        *reinterpret_cast<Halves*>(input_piece(s.input, row, column)) = hi;
        Packet<float, kPieceColumns> values;
#pragma unroll
        for (int i = 0; i < kPieceColumns; ++i) values.values[i] = l2 ? kept[i] * scale : kept[i];
        *reinterpret_cast<decltype(values)*>(s.values + int64_t{row} * padded_width + column) = values;
      });
  if (threadIdx.x % 32) return;
  const double factor = summary.factor(table.metric);
  s.input.scales[row] = l2 ? 2 * factor : factor;
  s.input.norms[row] = summary.norm;
  s.terms[row] =
      isnan(summary.squares) ? double2{NAN, NAN} : double2{factor, summary.squared_norm(table.metric)};
}

Grid grid_for(int vectors) { return {dim3(ceil_div(vectors, kWarps)), dim3(32 * kWarps)}; }

}  // namespace

cudaError_t write_rows(const Target& target, const Table& table, const TableRows& rows) {
  return launch(write_to_slots, target, grid_for(max(rows.count, rows.word_count / 1024)), table, rows);
}

cudaError_t move_rows(const Target& target, const Table& table, const TableRows& rows) {
  return launch(move_to_slots, target, grid_for(rows.count), table, rows);
}

cudaError_t read_rows(const Target& target, const Table& table, const TableRows& rows) {
  return launch(read_from_slots, target, grid_for(rows.count), table, rows);
}

cudaError_t split_queries(const Target& target, const Table& table, const Search& search) {
  return launch(split_query, target, grid_for(search.survivors.rows), table, search);
}

}  // namespace fuseline
