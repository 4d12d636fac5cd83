// The wgmma kernel for many rows on Hopper: persistent blocks, each with two producer threads and
// two consumer warpgroups.
//
// A block's tile is 128 features by 64, 128 or 256 rows. The two blocks of a cluster take
// neighbouring feature tiles of the same rows, and each multicasts half of the input to both.
// A consumer holds its 64 features' weights in registers for a step, and runs them over the rows
// in slabs of up to 128. Each slab's products start from zero, because tensor cores truncate, and
// are added to float32 sums while the other consumer has the tensor cores.
#include "epilogue.cuh"
#include "launch.cuh"
#include "level_sum.cuh"
#include "ring_sm90.cuh"

namespace fuseline {
namespace {

constexpr int kClusterBlocks = 2;
constexpr int kConsumerWarps = kTileStrips;
constexpr int kThreads = 32 * (kConsumerWarps + 4);
#ifndef BAND
#define BAND 2048
#endif
constexpr int kBandRows = BAND;

template <class S, int kRows>
struct Tiling {
  static constexpr int kTileRows = kRows;
  static constexpr int kSlabRows = kRows < 128 ? kRows : 128;
  static constexpr int kSlabs = kRows / kSlabRows;
  static constexpr int kSlabValues = kSlabRows / 2;
  static constexpr int kConsumerRegisters = kRows == 256 ? 240 : 232;
  static constexpr int kProducerRegisters = 504 - 2 * kConsumerRegisters;

  using WeightRing = Ring<kRows == 256 ? 2 : kRows == 128 ? 3 : 4, kTileStrips * S::kStripBytes>;
  using InputRing = Ring<kRows == 256 ? 5 : kRows == 128 ? 4 : 6, kSlabRows / kGroupRows * kGroupBytes>;
  static constexpr int kDataBytes = InputRing::kDataBytes + WeightRing::kDataBytes;
  static constexpr int kSharedBytes = kDataBytes + InputRing::kBarrierBytes + WeightRing::kBarrierBytes;
};

struct Tile {
  int feature_tile;
  int first_row;
};

// Calls `visit` for this block's tiles. They go down a band of rows before moving along the
// features, so that the tiles in flight form a square and share the most in L2.
template <class T, class Visit>
__device__ __forceinline__ void for_each_tile(const Layer& layer, const Call& call, Visit visit) {
  constexpr int kBandTiles = kBandRows / T::kTileRows;
  const int row_tiles = call.padded_rows / T::kTileRows;
  const int pairs = ceil_div(feature_tiles(layer), kClusterBlocks);
#pragma unroll 1
  for (int index = blockIdx.x / kClusterBlocks; index < row_tiles * pairs; index += gridDim.x / kClusterBlocks) {
    const int band_start = index / (kBandTiles * pairs) * kBandTiles;
    const int band_height = min(kBandTiles, row_tiles - band_start);
    const int within = index - band_start * pairs;
    visit(Tile{within / band_height * kClusterBlocks + static_cast<int>(blockIdx.x % kClusterBlocks),
               (band_start + within % band_height) * T::kTileRows});
  }
}

template <class S, class T>
__device__ __forceinline__ void produce_weights(const Layer& layer, const Call& call, typename T::WeightRing ring) {
  for_each_tile<T>(layer, call, [&](Tile tile) {
    const WeightTile<S> weights(layer, tile.feature_tile);
#pragma unroll 1
    for (int step = 0; step < layer.steps; ++step, ring.advance()) {
      ring.acquire(weights.step_bytes());
      if (weights.strips) ptx::bulk_copy(ring.data(), weights.strip(step, 0), weights.step_bytes(), ring.full());
    }
  });
}

template <class T>
__device__ __forceinline__ void produce_input(const Layer& layer, const Call& call, typename T::InputRing ring) {
  constexpr int kSlabBytes = T::InputRing::kSlotBytes;
  constexpr int kShareBytes = kSlabBytes / kClusterBlocks;
  const int share = blockIdx.x % kClusterBlocks * kShareBytes;
  wait_for_previous_kernel();
  for_each_tile<T>(layer, call, [&](Tile tile) {
    const uint8_t* source = input_group(call, 0, tile.first_row) + share;
#pragma unroll 1
    for (int step = 0; step < layer.steps; ++step, source += input_step_bytes(call)) {
#pragma unroll 1
      for (int slab = 0; slab < T::kSlabs; ++slab, ring.advance()) {
        ring.acquire(kSlabBytes);
        ptx::bulk_multicast(ring.data() + share, source + slab * kSlabBytes, kShareBytes, ring.full(),
                            (1 << kClusterBlocks) - 1);
      }
    }
  });
}

template <class S, int kValues>
__device__ __forceinline__ void start_products(float (&products)[kValues], const uint4 (&weights)[S::kFragments],
                                               uint32_t slab) {
  const uint64_t input = ptx::describe_operand(slab, kGroupBytes);
  ptx::begin_wgmma();
#pragma unroll
  for (int product = 0; product < S::kProducts; ++product) {
#pragma unroll
    for (int k = 0; k < kFragmentsPerPlane; ++k) {
      const int offset = S::input_plane(product) * kGroupPlaneBytes + k * 32;
      ptx::wgmma(products, weights[S::weight_plane(product) * kFragmentsPerPlane + k], input + (offset >> 4),
                 product > 0 || k > 0);
    }
  }
  ptx::commit_wgmma();
}

template <class S, class T>
__device__ __forceinline__ void consume(const Layer& layer, const Call& call, typename T::WeightRing weight_ring,
                                        typename T::InputRing input_ring, int strip) {
  const int lane = threadIdx.x % 32;
  wait_for_previous_kernel();
#ifdef TURNS
  if (strip >= 4) asm volatile("bar.arrive 1, 256;");
#endif
  for_each_tile<T>(layer, call, [&](Tile tile) {
    float sums[T::kSlabs * T::kSlabValues];
    sum_in_levels<S>(sums, layer.steps, [&](int) {
      uint4 weights[S::kFragments];
      weight_ring.wait_until_full();
#pragma unroll
      for (int i = 0; i < S::kFragments; ++i) {
        weights[i] = ptx::load_shared(weight_ring.data() + strip * S::kStripBytes + i * kFragmentBytes + lane * 16);
      }
#pragma unroll
      for (int slab = 0; slab < T::kSlabs; ++slab) {
        float products[T::kSlabValues];
        input_ring.wait_until_full();
#ifdef TURNS
        asm volatile("bar.sync %0, 256;" ::"r"(1 + strip / 4));
#endif
        start_products<S>(products, weights, input_ring.data());
#ifdef TURNS
        asm volatile("bar.arrive %0, 256;" ::"r"(2 - strip / 4));
#endif
        if (slab == 0 && ptx::elect_one()) ptx::arrive(weight_ring.free());
        ptx::wait_wgmma(products);
        if (ptx::elect_one()) {
          for (int block = 0; block < kClusterBlocks; ++block) ptx::arrive_at(input_ring.free(), block);
        }
        input_ring.advance();
#pragma unroll
        for (int i = 0; i < T::kSlabValues; ++i) sums[slab * T::kSlabValues + i] += products[i];
      }
      weight_ring.advance();
    });
#ifdef NOEPI
    if (call.wgmma == 7)
#endif
    finish_strip(layer, call, sums, tile.feature_tile * kTileFeatures + strip * kStripFeatures, tile.first_row);
    __syncwarp();
  });
}

template <class S, class T>
__global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, 1)
    linear_wgmma(const __grid_constant__ Layer layer, const __grid_constant__ Call call) {
  extern __shared__ __align__(1024) uint8_t shared[];  // the swizzle repeats every 1024 bytes
  const uint32_t data = ptx::shared_address(shared);
  const uint32_t barriers = data + T::kDataBytes;
  const typename T::InputRing input_ring(data, barriers);
  const typename T::WeightRing weight_ring(data + T::InputRing::kDataBytes, barriers + T::InputRing::kBarrierBytes);
  if (threadIdx.x == 0) {
    input_ring.init(kClusterBlocks * kConsumerWarps);
    weight_ring.init(kConsumerWarps);
    ptx::publish_barriers();
  }
  ptx::sync_cluster();

  // The shuffle tells the compiler that the whole warp takes one branch.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < kConsumerWarps) {
    ptx::claim_registers<T::kConsumerRegisters>();
    consume<S, T>(layer, call, weight_ring, input_ring, warp);
  } else {
    ptx::give_up_registers<T::kProducerRegisters>();
    if (threadIdx.x == 32 * kConsumerWarps) produce_weights<S, T>(layer, call, weight_ring);
    if (threadIdx.x == 32 * (kConsumerWarps + 1)) produce_input<T>(layer, call, input_ring);
    __syncwarp();
  }
  ptx::sync_cluster();  // a block must outlive its neighbour's last arrival at its barriers
}

template <class S, int kRows = 64>
cudaError_t launch_tiles(const Target& target, const Layer& layer, const Call& call) {
  if (call.tile_rows == kRows) {
    using T = Tiling<S, kRows>;
    const int tiles = call.padded_rows / kRows * ceil_div(feature_tiles(layer), kClusterBlocks);
    const Grid grid{.blocks = dim3(kClusterBlocks * min(tiles, target.processors / kClusterBlocks)),
                    .threads = dim3(kThreads),
                    .shared_bytes = T::kSharedBytes,
                    .start_early = true};
    return launch(linear_wgmma<S, T>, target, grid, layer, call);
  }
  if constexpr (kRows < 256) return launch_tiles<S, 2 * kRows>(target, layer, call);
  return cudaErrorInvalidValue;
}

}  // namespace

cudaError_t linear_sm90(const Target& target, const Layer& layer, const Call& call) {
  return with_scheme(layer.scheme, [&]<class S>(S) { return launch_tiles<S>(target, layer, call); });
}

}  // namespace fuseline
