// Each row's k largest scores. A block streams one segment of a row past a threshold, the k-th best
// so far, and sorts only when its buffer fills. A second pass does the same over the segments' winners.
#include "launch.cuh"
#include "layout.cuh"

namespace fuseline {
namespace {

constexpr int kThreads = 512;
constexpr int kPerThread = 4;
constexpr int kRound = kThreads * kPerThread;  // also the largest k: MAX_TOP_K in linear.py

// A key orders as the answer does: by score with NaN lowest, then by lower index. Keys are distinct,
// and the padding, zero, is below them all.
using Key = uint64_t;

__device__ Key make_key(float score, uint32_t index) {
  const uint32_t bits = __float_as_uint(__fadd_rn(score, 0.f));  // adding zero turns -0 into +0
  const uint32_t rank = isnan(score) ? 0 : bits >> 31 ? ~bits : bits | 0x80000000;
  return Key{rank} << 32 | ~index;
}

__device__ uint32_t index_of(Key key) { return ~static_cast<uint32_t>(key); }

// Bitonic, descending.
__device__ void sort(Key* keys, int count) {
  const int size = count > 1 ? 1 << (32 - __clz(count - 1)) : 1;
  for (int i = count + threadIdx.x; i < size; i += kThreads) keys[i] = 0;
  __syncthreads();
  for (int run = 2; run <= size; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (distance - 1));
        const Key a = keys[low], b = keys[low + distance];
        if ((a < b) == ((low & run) == 0)) keys[low] = b, keys[low + distance] = a;
      }
      __syncthreads();
    }
  }
}

// Leaves the best of read(first) ... read(end - 1) sorted in `keys`, and returns how many: k at most.
template <class Read>
__device__ int select(Key* keys, int first, int end, int k, Read read) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  Key threshold = 0;
  for (int start = first; start < end; start += kRound) {
    Key round[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int at = start + i * kThreads + threadIdx.x;
      round[i] = at < end ? read(at) : 0;
    }
    bool filled = false;
#pragma unroll
    for (const Key key : round) {
      if (key <= threshold) continue;
      const int place = atomicAdd(&count, 1);
      keys[place] = key;
      filled |= place >= kRound - 1;
    }
    if (__syncthreads_or(filled)) {
      sort(keys, count);
      threshold = keys[k - 1];
      if (threadIdx.x == 0) count = k;
      __syncthreads();
    }
  }
  sort(keys, count);
  return min(count, k);
}

struct Problem {
  const float* scores;
  Key* candidates;  // [rows][segments][k]
  float* values;
  int64_t* indices;
  int columns;
  int k;
  int segments;
};

__device__ void store_answer(const Problem& p, int64_t row, const Key* keys) {
  for (int i = threadIdx.x; i < p.k; i += kThreads) {
    p.indices[row * p.k + i] = index_of(keys[i]);
    p.values[row * p.k + i] = p.scores[row * p.columns + index_of(keys[i])];
  }
}

__global__ void __launch_bounds__(kThreads) select_in_segments(const Problem p) {
  __shared__ Key keys[2 * kRound];
  const int64_t row = blockIdx.x;
  const auto boundary = [&](int segment) {
    return static_cast<int>(int64_t{p.columns} * segment / p.segments);
  };
  const int found = select(keys, boundary(blockIdx.y), boundary(blockIdx.y + 1), p.k,
                           [&](int column) { return make_key(p.scores[row * p.columns + column], column); });
  if (p.segments == 1) return store_answer(p, row, keys);
  Key* winners = p.candidates + (row * p.segments + blockIdx.y) * p.k;
  for (int i = threadIdx.x; i < p.k; i += kThreads) winners[i] = i < found ? keys[i] : 0;
}

__global__ void __launch_bounds__(kThreads) select_across_segments(const Problem p) {
  __shared__ Key keys[2 * kRound];
  const int64_t row = blockIdx.x;
  select(keys, 0, p.segments * p.k, p.k, [&](int i) { return p.candidates[row * p.segments * p.k + i]; });
  store_answer(p, row, keys);
}

}  // namespace

cudaError_t top_k(const Target& target, const float* scores, int rows, int columns, int k, int segments,
                  uint64_t* candidates, float* values, int64_t* indices) {
  const Problem problem{scores, candidates, values, indices, columns, k, segments};
  const cudaError_t status =
      launch(select_in_segments, target, {dim3(rows, segments), dim3(kThreads)}, problem);
  if (status || segments == 1) return status;
  return launch(select_across_segments, target, {dim3(rows), dim3(kThreads)}, problem);
}

}  // namespace fuseline
