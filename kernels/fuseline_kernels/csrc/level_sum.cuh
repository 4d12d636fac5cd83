// Float32 sums over a long K. Adding like terms to one sum rounds the same way each time, so that
// the error would grow with K. After each level of steps the sums move into totals, and what that
// addition rounds away stays behind as the start of the next level.
#pragma once

namespace fuseline {

#ifndef LEVEL
#define LEVEL 32
#endif
template <class S>
constexpr int kLevelSteps = S::kFast ? 1024 : LEVEL;

// After the last level, `sums` holds the whole sum.
template <int kValues>
__device__ __forceinline__ void end_level(float (&sums)[kValues], float* totals, bool first, bool last) {
  constexpr int kBatch = kValues < 4 * 2 ? kValues : kValues / 2;  // loads whose latencies overlap
#pragma unroll
  for (int start = 0; start < kValues; start += kBatch) {
    float batch[kBatch] = {};
    if (!first) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = totals[start + i];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      float& sum = sums[start + i];
      const float total = batch[i] + sum;
      sum = last ? total : sum - (total - batch[i]);  // Dekker's two-sum
      batch[i] = total;
    }
    if (!last) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) totals[start + i] = batch[i];
    }
  }
}

// Calls step(index) `steps` times, each adding into `sums`, and leaves the whole sum there.
template <class S, int kValues, class Step>
__device__ __forceinline__ void sum_in_levels(float (&sums)[kValues], int steps, Step step) {
  // No registers are left for the totals. An offset that the compiler cannot know to be zero puts
  // them in local memory.
  alignas(16) float storage[kValues + 4];
  float* const totals = storage + 4 * blockIdx.z;
#pragma unroll
  for (float& sum : sums) sum = 0.f;
#pragma unroll 1
  for (int done = 1; done <= steps; ++done) {
    step(done - 1);
    if (steps > kLevelSteps<S> && (done % kLevelSteps<S> == 0 || done == steps)) {
      end_level(sums, totals, done == kLevelSteps<S>, done == steps);
    }
  }
}

}  // namespace fuseline
