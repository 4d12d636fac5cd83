// The library's C entry points. Each queues its kernels, and returns an error message or null.
#include "api.h"

#define FUSELINE_EXPORT extern "C" __attribute__((visibility("default"))) const char*

namespace fuseline {
namespace {

template <class Launch>
const char* on_device(const Target& target, Launch launch) {
  cudaError_t status = cudaSetDevice(target.device);
  if (status == cudaSuccess) status = launch();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

cudaError_t linear(const Target& target, const Layer& layer, const Call& call) {
  if (cudaError_t status = split_input(target, layer, call)) return status;
#ifdef FUSELINE_WGMMA
  if (call.wgmma) return linear_sm90(target, layer, call);
#endif
  return linear_sm80(target, layer, call);
}

}  // namespace

FUSELINE_EXPORT fuseline_pack(const Target* target, const Layer* layer, const Matrix* block, int first_row,
                              int rows, int32_t* segment_exponents) {
  return on_device(*target,
                   [&] { return pack_weights(*target, *layer, *block, first_row, rows, segment_exponents); });
}

FUSELINE_EXPORT fuseline_linear(const Target* target, const Layer* layer, const Call* call) {
  return on_device(*target, [&] { return linear(*target, *layer, *call); });
}

FUSELINE_EXPORT fuseline_matvec(const Target* target, const Matrix* a, const float* v, const Matrix* out,
                                int rows, int columns, int span_columns, double* partials) {
  return on_device(*target,
                   [&] { return matvec(*target, *a, v, *out, rows, columns, span_columns, partials); });
}

FUSELINE_EXPORT fuseline_top_k(const Target* target, const float* scores, int rows, int columns, int k,
                               int segments, uint64_t* candidates, float* values, int64_t* indices) {
  return on_device(*target, [&] {
    return top_k(*target, scores, rows, columns, k, segments, candidates, values, indices);
  });
}

}  // namespace fuseline
