// A native back end for Triton Inference Server 2.51: one dense layer, by cuBLAS in true float32.
//
// A model's folder holds 1/layer.txt, with the fields of `Layer`. The server's standard input brings the
// weights and then the biases, once for all of its models. Any unexpected failure aborts.
// With -DCPU_ONLY (g++ -x c++), plain loops stand in for CUDA.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <mutex>
#include <string>
#include <vector>

#include "triton_api.h"

#ifdef CPU_ONLY
#define HOST_DEVICE
#else
#include <cublas_v2.h>
#define HOST_DEVICE __host__ __device__
#endif

// Triton, CUDA and cuBLAS all return zero for success.
#define CHECK(call)                                             \
  do {                                                          \
    if (call) {                                                 \
      fprintf(stderr, "line %d failed: %s\n", __LINE__, #call); \
      abort();                                                  \
    }                                                           \
  } while (0)

namespace {

// The bus moves one chunk while the host copies another.
constexpr uint64_t kChunkBytes = 4 << 20;
constexpr int kMostTunedRows = 64;

// Any other operation is 0.5 * y + y.
constexpr char kMatvec = 'm';
constexpr char kReluDiv = 'u';

struct Layer {
  char operation;
  int out_features;
  int in_features;
  int most_rows;
  bool pinned;  // whether rows pass through pinned memory, or go directly from and to Triton's buffers
  int copy_threads;

  uint64_t input_bytes(uint64_t rows) const { return sizeof(float) * rows * in_features; }
  uint64_t output_bytes(uint64_t rows) const { return sizeof(float) * rows * out_features; }
  uint64_t weight_count() const { return uint64_t(out_features) * in_features; }
};

HOST_DEVICE float finish(char operation, float y) {
  return operation == kReluDiv ? (y < 0 ? 0 : y / 2) : 0.5f * y + y;
}

#ifdef CPU_ONLY

class Device {
 public:
  explicit Device(const Layer& layer) : layer_(layer) {}

  char* allocate(uint64_t bytes) { return static_cast<char*>(calloc(bytes, 1)); }
  char* allocate_pinned(uint64_t bytes) { return allocate(bytes); }
  void copy(void* to, const void* from, uint64_t bytes) { memcpy(to, from, bytes); }
  void synchronize() {}
  void mark(uint64_t) {}
  void wait_for(uint64_t) {}

  void forward(const float* parameters, const float* x, float* y, int rows) {
    const int n = layer_.out_features, k = layer_.in_features;
    const float* bias = parameters + layer_.weight_count();
    for (uint64_t i = 0; i < uint64_t(rows) * n; i++) {
      const float *row = x + i / n * k, *weights = parameters + i % n * k;
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int j = 0; j < k; j++) sum += row[j] * weights[j];
      y[i] = layer_.operation == kMatvec ? sum : finish(layer_.operation, sum + bias[i % n]);
    }
  }

 private:
  const Layer layer_;
};

#else

__global__ void epilogue(char operation, float* y, const float* bias, int n) {
  for (int j = blockIdx.y * blockDim.x + threadIdx.x; j < n; j += gridDim.y * blockDim.x) {
    y[uint64_t(blockIdx.x) * n + j] = finish(operation, y[uint64_t(blockIdx.x) * n + j] + bias[j]);
  }
}

// One stream, with an event for each chunk of the output.
class Device {
 public:
  explicit Device(const Layer& layer)
      : layer_(layer), events_(layer.output_bytes(layer.most_rows) / kChunkBytes + 1) {
    CHECK(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    CHECK(cublasCreate(&blas_));
    CHECK(cublasSetStream(blas_, stream_));
    CHECK(cublasSetMathMode(blas_, CUBLAS_DEFAULT_MATH));
    for (auto& event : events_) CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  }

  char* allocate(uint64_t bytes) {
    void* memory;
    CHECK(cudaMalloc(&memory, bytes));
    CHECK(cudaMemsetAsync(memory, 0, bytes, stream_));
    return static_cast<char*>(memory);
  }

  char* allocate_pinned(uint64_t bytes) {
    void* memory;
    CHECK(cudaMallocHost(&memory, bytes));
    return static_cast<char*>(memory);
  }

  void copy(void* to, const void* from, uint64_t bytes) {
    CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
  }

  void synchronize() { CHECK(cudaStreamSynchronize(stream_)); }
  void mark(uint64_t chunk) { CHECK(cudaEventRecord(events_[chunk], stream_)); }
  void wait_for(uint64_t chunk) { CHECK(cudaEventSynchronize(events_[chunk])); }

  void forward(const float* parameters, const float* x, float* y, int rows) {
    const int n = layer_.out_features, k = layer_.in_features;
    const float one = 1, zero = 0;
    CHECK(cublasSgemm(blas_, CUBLAS_OP_T, CUBLAS_OP_N, n, rows, k, &one, parameters, k, x, k, &zero, y, n));
    if (layer_.operation != kMatvec) {
      const float* bias = parameters + layer_.weight_count();
      epilogue<<<dim3(rows, (n + 1023) / 1024), 256, 0, stream_>>>(layer_.operation, y, bias, n);
    }
    CHECK(cudaGetLastError());
  }

 private:
  const Layer layer_;
  std::vector<cudaEvent_t> events_;
  cudaStream_t stream_;
  cublasHandle_t blas_;
};

#endif

uint64_t now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void copy_on_host(char* to, const char* from, uint64_t bytes, int threads) {
  if (threads == 1 || bytes < kChunkBytes / 4) {
    memcpy(to, from, bytes);
    return;
  }
  constexpr uint64_t kPiece = kChunkBytes / 16;
#pragma omp parallel for num_threads(threads)
  for (uint64_t at = 0; at < bytes; at += kPiece) {
    memcpy(to + at, from + at, bytes - at < kPiece ? bytes - at : kPiece);
  }
}

// One request of a batch, and where its answer goes.
struct Job {
  TRITONBACKEND_Request* request;
  int64_t rows;
  TRITONBACKEND_Response* response;
  TRITONSERVER_Error* error;
  void* output;
  TRITONSERVER_MemoryType memory;
};

// Runs the batches of one model instance. It lives as long as the process, so it frees nothing.
class Runner {
 public:
  explicit Runner(const Layer& layer)
      : layer_(layer),
        device_(layer),
        x_(device_.allocate(layer.input_bytes(layer.most_rows))),
        y_(device_.allocate(layer.output_bytes(layer.most_rows))),
        staged_x_(device_.allocate_pinned(layer.input_bytes(layer.most_rows))),
        staged_y_(device_.allocate_pinned(layer.output_bytes(layer.most_rows))) {
    static std::once_flag loaded;
    std::call_once(loaded, [this] { load_parameters(); });
    forward(layer.most_rows);
    device_.synchronize();
  }

  // Triton has checked each request's type and shape, and that the batch has at most `most_rows`.
  void execute(TRITONBACKEND_ModelInstance* instance, std::vector<Job>& jobs) {
    // Not at start-up, when other servers may be loading on the GPU.
    static const std::vector<int> padded_rows = tune();
    const uint64_t began = now();
    const uint64_t rows = upload(jobs);
    const uint64_t uploaded = now();
    forward(padded_rows[rows]);
    if (layer_.pinned) start_download(layer_.output_bytes(rows));
    for (Job& job : jobs) open_response(job);

    uint64_t offset = 0, landed_chunks = 0, answered = now();
    for (Job& job : jobs) {
      fill_response(job, offset, landed_chunks);
      offset += layer_.output_bytes(job.rows);
      answered = now();
      CHECK(TRITONBACKEND_ModelInstanceReportStatistics(instance, job.request, !job.error, began, uploaded,
                                                        answered, answered));
      CHECK(TRITONBACKEND_ResponseSend(job.response, TRITONSERVER_RESPONSE_COMPLETE_FINAL, job.error));
      if (job.error) TRITONSERVER_ErrorDelete(job.error);
    }
    CHECK(TRITONBACKEND_ModelInstanceReportBatchStatistics(instance, rows, began, uploaded, answered, now()));
    for (Job& job : jobs) CHECK(TRITONBACKEND_RequestRelease(job.request, TRITONSERVER_REQUEST_RELEASE_ALL));
  }

 private:
  void load_parameters() {
    const uint64_t biases = layer_.operation == kMatvec ? 0 : layer_.out_features;
    const uint64_t bytes = sizeof(float) * (layer_.weight_count() + biases);
    const uint64_t step = layer_.input_bytes(layer_.most_rows);
    char* parameters = device_.allocate(bytes);
    for (uint64_t at = 0; at < bytes; at += step) {
      const uint64_t size = std::min(step, bytes - at);
      CHECK(fread(staged_x_, 1, size, stdin) != size);
      device_.copy(parameters + at, staged_x_, size);
      device_.synchronize();
    }
    parameters_ = reinterpret_cast<float*>(parameters);
  }

  void forward(int rows) {
    device_.forward(parameters_, reinterpret_cast<float*>(x_), reinterpret_cast<float*>(y_), rows);
  }

  // cuBLAS can be far slower for 2 rows than for 8. Gives, for each count, the count to pad it to.
  std::vector<int> tune() {
    std::vector<int> padded(layer_.most_rows + 1);
    uint64_t best = UINT64_MAX;
    for (int rows = layer_.most_rows; rows > 0; rows--) {
      uint64_t took = UINT64_MAX;
      for (int attempt = 0; attempt < 3 && layer_.most_rows <= kMostTunedRows; attempt++) {
        const uint64_t began = now();
        forward(rows);
        device_.synchronize();
        took = std::min(took, now() - began);
      }
      padded[rows] = took * 0.9 > best ? padded[rows + 1] : rows;
      best = std::min(best, took);
    }
    return padded;
  }

  // Joins the requests' rows on the device, and counts them.
  uint64_t upload(std::vector<Job>& jobs) {
    uint64_t rows = 0, filled = 0, sent = 0;
    const auto send_staged = [&] {
      if (filled > sent) device_.copy(x_ + sent, staged_x_ + sent, filled - sent);
      sent = filled;
    };
    for (Job& job : jobs) {
      TRITONBACKEND_Input* input;
      const int64_t* shape;
      uint32_t buffers;
      CHECK(TRITONBACKEND_RequestInputByIndex(job.request, 0, &input));
      CHECK(TRITONBACKEND_InputProperties(input, nullptr, nullptr, &shape, nullptr, nullptr, &buffers));
      job.rows = shape[0];
      rows += job.rows;
      for (uint32_t buffer = 0; buffer < buffers; buffer++) {
        const void* from;
        uint64_t bytes;
        TRITONSERVER_MemoryType memory = TRITONSERVER_MEMORY_CPU_PINNED;
        int64_t memory_id = 0;
        CHECK(TRITONBACKEND_InputBuffer(input, buffer, &from, &bytes, &memory, &memory_id));
        CHECK(filled + bytes > layer_.input_bytes(layer_.most_rows));
        if (!layer_.pinned || memory != TRITONSERVER_MEMORY_CPU) {
          send_staged();
          device_.copy(x_ + filled, from, bytes);
          filled += bytes;
          sent = filled;
          continue;
        }
        for (uint64_t at = 0; at < bytes; at += kChunkBytes) {
          const uint64_t size = std::min(kChunkBytes, bytes - at);
          copy_on_host(staged_x_ + filled, static_cast<const char*>(from) + at, size, layer_.copy_threads);
          filled += size;
          if (filled - sent >= kChunkBytes) send_staged();
        }
      }
    }
    send_staged();
    return rows;
  }

  void start_download(uint64_t bytes) {
    for (uint64_t at = 0; at < bytes; at += kChunkBytes) {
      device_.copy(staged_y_ + at, y_ + at, std::min(kChunkBytes, bytes - at));
      device_.mark(at / kChunkBytes);
    }
  }

  // Runs while the GPU works. Asked for pinned memory, the gRPC front end still gives pageable.
  void open_response(Job& job) {
    const int64_t shape[] = {job.rows, layer_.out_features};
    TRITONBACKEND_Output* output;
    int64_t memory_id = 0;
    job.memory = TRITONSERVER_MEMORY_CPU_PINNED;
    CHECK(TRITONBACKEND_ResponseNew(&job.response, job.request));
    CHECK(TRITONBACKEND_ResponseOutput(job.response, &output, "y", TRITONSERVER_TYPE_FP32, shape, 2));
    const uint64_t bytes = layer_.output_bytes(job.rows);
    job.error = TRITONBACKEND_OutputBuffer(output, &job.output, bytes, &job.memory, &memory_id);
  }

  // Waits only for the chunks that hold this job's rows, so that early jobs are answered early.
  void fill_response(const Job& job, uint64_t offset, uint64_t& landed_chunks) {
    const uint64_t bytes = layer_.output_bytes(job.rows);
    if (job.error) {
      device_.synchronize();
    } else if (!layer_.pinned || job.memory != TRITONSERVER_MEMORY_CPU) {
      device_.copy(job.output, y_ + offset, bytes);
      device_.synchronize();
    } else {
      for (uint64_t done = 0; done < bytes;) {
        const uint64_t at = offset + done;
        const uint64_t size = std::min(kChunkBytes - at % kChunkBytes, bytes - done);
        for (; landed_chunks <= at / kChunkBytes; landed_chunks++) device_.wait_for(landed_chunks);
        copy_on_host(static_cast<char*>(job.output) + done, staged_y_ + at, size, layer_.copy_threads);
        done += size;
      }
    }
  }

  // The weights and then the biases, shared by every model and instance of the server.
  static inline float* parameters_;

  const Layer layer_;
  Device device_;
  char* const x_;
  char* const y_;
  char* const staged_x_;
  char* const staged_y_;
};

Layer read_layer(TRITONBACKEND_ModelInstance* instance) {
  TRITONBACKEND_Model* model;
  TRITONBACKEND_ArtifactType artifact;
  const char* folder;
  CHECK(TRITONBACKEND_ModelInstanceModel(instance, &model));
  CHECK(TRITONBACKEND_ModelRepository(model, &artifact, &folder));
  Layer layer;
  std::ifstream file(std::string(folder) + "/1/layer.txt");
  file >> layer.operation >> layer.out_features >> layer.in_features;
  file >> layer.most_rows >> layer.pinned >> layer.copy_threads;
  CHECK(file.fail());
  return layer;
}

}  // namespace

extern "C" TRITONSERVER_Error* TRITONBACKEND_ModelInstanceInitialize(TRITONBACKEND_ModelInstance* instance) {
  uint32_t major, minor;
  CHECK(TRITONBACKEND_ApiVersion(&major, &minor));
  CHECK(major != 1 || minor < 19);
  return TRITONBACKEND_ModelInstanceSetState(instance, new Runner(read_layer(instance)));
}

extern "C" TRITONSERVER_Error* TRITONBACKEND_ModelInstanceExecute(TRITONBACKEND_ModelInstance* instance,
                                                                  TRITONBACKEND_Request** requests,
                                                                  uint32_t count) {
  void* runner;
  CHECK(TRITONBACKEND_ModelInstanceState(instance, &runner));
  std::vector<Job> jobs(count);
  for (uint32_t i = 0; i < count; i++) jobs[i].request = requests[i];
  static_cast<Runner*>(runner)->execute(instance, jobs);
  return nullptr;
}
