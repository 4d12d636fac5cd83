// Float32 sums over a long K. Adding like terms to one sum rounds the same way each time, so that
// the error would grow with K. After each level of steps the sums move into totals, and what that
// addition rounds away stays behind as the start of the next level.
#pragma once

namespace fuseline {

template <class S>
constexpr int kLevelSteps = S::kFast ? 128 : 32;
constexpr int kMaxLevelShift = 2;

// Calls visit(i, totals[i]) for each total. A batch's loads overlap their latencies.
template <int kValues, class Visit>
__device__ __forceinline__ void with_totals(const float* totals, Visit visit) {
  constexpr int kCount = kValues < 64 ? kValues : 64;
#pragma unroll
  for (int start = 0; start < kValues; start += kCount) {
    if (blockIdx.y > start) continue;  // never; without a branch ptxas mingles the batches, and spills
    float batch[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) batch[i] = totals[start + i];
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(start + i, batch[i]);
  }
}

// Calls add_steps(first, end) for each level, to add into `sums`, and leaves the whole sum there.
// Levels end `shift` steps late, so that warps can take turns at the cost.
template <class S, int kValues, class AddSteps>
__device__ __forceinline__ void sum_in_levels(float (&sums)[kValues], int steps, int shift,
                                              AddSteps add_steps) {
  // No registers are left for the totals. An offset that the compiler cannot know to be zero puts
  // them in local memory.
  alignas(16) float storage[kValues + 4];
  float* const totals = storage + 4 * blockIdx.z;
#pragma unroll
  for (float& sum : sums) sum = 0.f;
  int done = 0;
#pragma unroll 1
  while (true) {
    const bool first = done == 0;
    int end = done + kLevelSteps<S> + (first ? shift : 0);
    if (end + kMaxLevelShift >= steps) end = steps;
    add_steps(done, end);
    done = end;

    if (done == steps) {
      if (!first) with_totals<kValues>(totals, [&](int i, float total) { sums[i] += total; });
      return;
    }
    if (first) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) totals[i] = sums[i], sums[i] = 0.f;
    } else {
      with_totals<kValues>(totals, [&](int i, float total) {
        const float rounded = totals[i] = total + sums[i];
        sums[i] -= rounded - total;  // Dekker's two-sum
      });
    }
  }
}

}  // namespace fuseline
