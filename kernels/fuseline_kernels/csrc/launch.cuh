// Kernel launches, and the overlap of one kernel's start with the end of the one before.
#pragma once

#include "api.h"

namespace fuseline {

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  // From sm_90 on, start before the previous kernel ends. The kernel calls wait_for_previous_kernel().
  bool start_early = false;
};

template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), const Target& target, const Grid& grid,
                   const Arguments&... arguments) {
  if (grid.shared_bytes > 48 * 1024) {
    cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes);
    if (status) return status;
  }
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = target.stream,
                                  .attrs = &early,
                                  .numAttrs = grid.start_early && target.major >= 9 ? 1u : 0u};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace fuseline
