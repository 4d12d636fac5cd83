// A·v on an unprepared matrix, which is bound by reading A. A warp takes a few rows, so that they
// share the loads of v, over one span of columns. Short float32 sums are added up in float64.
#include "elements.cuh"
#include "launch.cuh"
#include "layout.cuh"
#include "ptx_sm80.cuh"

namespace fuseline {
namespace {

constexpr int kBlockWarps = 4;
constexpr int kWarpRows = 4;
constexpr int kLoadsInFlight = 4;  // of 16 bytes, for each row and lane

__device__ void store_result(const Matrix& out, int row, double value) {
  with_elements(out, [&]<class T>(T* data) { data[row] = T(static_cast<float>(value)); });
}

template <class T>
__global__ void __launch_bounds__(32 * kBlockWarps) multiply_spans(const Matvec p) {
  constexpr int kCount = 16 / sizeof(T);
  constexpr int kStride = 32 * kCount;
  using Weights = Packet<T, kCount>;
  using Inputs = Packet<float, kCount>;
  follow_previous_kernel();
  const int lane = threadIdx.x % 32;
  const int64_t warp = int64_t{blockIdx.x} * kBlockWarps + threadIdx.x / 32;
  const int span = warp % p.spans;
  const int first_row = warp / p.spans * kWarpRows;
  if (first_row >= p.rows) return;

  const T* rows[kWarpRows];
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    rows[r] = static_cast<const T*>(p.a.data) + min(first_row + r, p.rows - 1) * p.a.row_stride;
  }
  const bool aligned =
      is_aligned_for<Weights>(p.a.data) && p.a.row_stride % kCount == 0 && is_aligned_for<Inputs>(p.v);
  int column = span * p.span_columns;
  const int end = min(p.columns, column + p.span_columns);
  double totals[kWarpRows] = {};

  for (; aligned && column + kLoadsInFlight * kStride <= end; column += kLoadsInFlight * kStride) {
    uint4 loaded[kLoadsInFlight][kWarpRows];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight * kWarpRows; ++i) {
      const int r = i / kLoadsInFlight, load = i % kLoadsInFlight;
      loaded[load][r] = ptx::load_streaming(rows[r] + column + load * kStride + lane * kCount);
    }
    float sums[kWarpRows] = {};
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const Inputs v = *reinterpret_cast<const Inputs*>(p.v + column + load * kStride + lane * kCount);
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) {
        Weights a;
        memcpy(&a, &loaded[load][r], sizeof a);
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          sums[r] = fmaf(static_cast<float>(a.values[i]), v.values[i], sums[r]);
      }
    }
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) totals[r] += sums[r];
  }

  // The end of the span, or all of it if the rows are not aligned.
  for (column += lane; column < end; column += 4 * 32) {
    float sums[kWarpRows] = {};
#pragma unroll
    for (int i = 0; i < 4 * kWarpRows; ++i) {
      const int r = i % kWarpRows, at = column + i / kWarpRows * 32;
      if (at < end) sums[r] = fmaf(static_cast<float>(rows[r][at]), p.v[at], sums[r]);
    }
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) totals[r] += sums[r];
  }

#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    const double total = warp_sum(totals[r]);
    if (lane != 0 || first_row + r >= p.rows) continue;
    if (p.spans == 1) {
      store_result(p.out, first_row + r, total);
    } else {
      p.partials[int64_t{first_row + r} * p.spans + span] = total;
    }
  }
}

__global__ void __launch_bounds__(32 * kBlockWarps) add_spans(const Matvec p) {
  const int row = blockIdx.x * kBlockWarps + threadIdx.x / 32;
  wait_for_previous_kernel();
  if (row >= p.rows) return;
  double total = 0;
  for (int span = threadIdx.x % 32; span < p.spans; span += 32)
    total += p.partials[int64_t{row} * p.spans + span];
  total = warp_sum(total);
  if (threadIdx.x % 32 == 0) store_result(p.out, row, total);
}

}  // namespace

cudaError_t matvec(const Target& target, const Matvec& p) {
  const int64_t warps = int64_t{ceil_div(p.rows, kWarpRows)} * p.spans;
  const dim3 threads(32 * kBlockWarps);
  const cudaError_t status = with_elements(p.a, [&]<class T>(T*) {
    return launch(multiply_spans<T>, target, {dim3(ceil_div<int64_t>(warps, kBlockWarps)), threads}, p);
  });
  if (status || p.spans == 1) return status;
  return launch(add_spans, target, {dim3(ceil_div(p.rows, kBlockWarps)), threads}, p);
}

}  // namespace fuseline
