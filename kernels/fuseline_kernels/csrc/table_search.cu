// A table's exact scores, and the choice among them. tables/cuda_search.py tells the whole story.
// A key's index is a slot, and its score is the higher the better: a distance is negated.
#include "launch.cuh"
#include "screen.cuh"
#include "select.cuh"
#include "table.cuh"

namespace fuseline {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kPairsBetweenSorts = 256;

// Slots are in no order, so a tie looks at the ids.
struct WorseRow {
  const Table& table;

  __device__ bool operator()(Key a, Key b) const {
    if ((a ^ b) >> 32 || a == b) return a < b;
    const Cell first = table.cells[index_of(a)], second = table.cells[index_of(b)];
    return table.string_ids ? compare_strings(first, table.heap, second, table.heap) > 0
                            : first.key > second.key;
  }
};

__device__ uint32_t passing_rows(const Table& table, const Masks& masks, int strip, int query) {
  if (!masks.bits) return existing_rows(strip, table.rows);
  return masks.bits[int64_t{strip} * masks.rows + (masks.rows > 1 ? query : 0)];
}

// A warp scores the rows at `slot` and `slot + 1`. Lanes 0 and 1 get their keys, or zero for a row that
// does not pass. Sums of four terms are added in float64, in an order that the width alone decides.
template <bool kL2>
__device__ __forceinline__ Key score_pair(const Table& table, const Search& s, int query, int slot) {
  const int lane = threadIdx.x % 32, quarter = lane % 4;
  const uint32_t passing =
      passing_rows(table, s.masks, slot / kStripFeatures, query) >> slot % kStripFeatures & 3;
  uint8_t* tile = table.tiles[slot / kTileFeatures];
  const VectorTerms terms[2] = {table.terms[slot], table.terms[slot + 1]};
  const float* values = s.values + int64_t{query} * padded_query_width(table) + 2 * quarter;
  double sums[2] = {};
#pragma unroll 3
  for (int column = lane / 4 * 16; column < table.planes * kPlaneColumns; column += 8 * 16) {
    const uint8_t* fragment = vector_piece(table, tile, slot, column) + 16 * quarter;
    const uint4 high = ptx::load_streaming(fragment);
    const uint4 low = table.parts == 2 ? ptx::load_streaming(fragment + kWholePlaneBytes) : uint4{};
    float parts[2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 hi = __half22float2(reinterpret_cast<const __half2*>(&high)[i]);
      const float2 lo = __half22float2(reinterpret_cast<const __half2*>(&low)[i]);
      const float2 q = *reinterpret_cast<const float2*>(values + column + i / 2 * 8);
      const auto add = [&](float w, float x) {
        const float difference = fmaf(w, terms[i % 2].scale, -x);
        parts[i % 2] = kL2 ? fmaf(difference, difference, parts[i % 2]) : fmaf(w, x, parts[i % 2]);
      };
      add(hi.x + lo.x, q.x), add(hi.y + lo.y, q.y);
    }
    sums[0] += parts[0], sums[1] += parts[1];
  }
  const double first = warp_sum(sums[0]), second = warp_sum(sums[1]), sum = lane ? second : first;
  float score = kL2 ? -sum : sum * (lane ? terms[1].factor : terms[0].factor) * s.terms[query].x;
  if (table.metric == Metric::kCosine) score = fminf(fmaxf(score, -1.f), 1.f);
  return passing >> lane & 1 ? ranked_key(rank_of(score), slot + lane) : 0;
}

template <bool kL2>
__global__ void __launch_bounds__(kThreads) score_seed(const Table table, const Search s) {
  follow_previous_kernel();
  const int query = blockIdx.x, place = blockIdx.y * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (place >= s.seeds.row_stride) return;
  const Key seed = row_of(s.seeds, query)[place];
  const bool wanted = seed && !isnan(s.terms[query].x);
  const Key key = wanted ? score_pair<kL2>(table, s, query, index_of(seed)) : 0;
  if (lane < 2) row_of(s.seed_scores, query)[2 * place + lane] = key;
}

// One query's share of the groups, and the best rows that the block has found in them.
template <bool kL2>
class Sweep {
 public:
  __device__ Sweep(const Table& table, const Search& s)
      : table_(table), s_(s), query_(blockIdx.x), threshold_(*row_of(s.survivors.threshold, query_)) {}

  __device__ void run() {
    const Survivors& screen = s_.survivors;
    const int depth = ceil_div(screen.strips, screen.groups);
    if (threadIdx.x == 0) state().key_count = 0;
    const int groups = isnan(s_.terms[query_].x) ? 0 : screen.groups;
    for (int first = blockIdx.y; first < groups; first += kThreads * s_.parts) {
      const int own = first + threadIdx.x * s_.parts;
      if (threadIdx.x == 0) state().group_count = 0;
      __syncthreads();
      if (own < min(groups, screen.strips) &&
          row_of(screen.group_bests, query_)[own] >> 32 >= least_bound()) {
        state().groups[atomicAdd(&state().group_count, 1)] = own;
      }
      __syncthreads();
      const int tasks = state().group_count * depth;
      for (int task = threadIdx.x; task - threadIdx.x < tasks; task += kThreads) {
        const int group = task < tasks ? state().groups[task / depth] : screen.strips;
        take_strips(group, group + task % depth * screen.groups);
      }
      __syncthreads();
    }
    __syncthreads();
    const int count = state().key_count;
    if (count > s_.k) sort<kThreads>(state().keys, count, WorseRow{table_});
    Key* winners = row_of(s_.winners, query_) + (1 + blockIdx.y) * s_.k;
    for (int i = threadIdx.x; i < s_.k; i += kThreads) winners[i] = i < count ? state().keys[i] : 0;
  }

 private:
  struct State {
    Key keys[kSelectionKeys];
    int32_t groups[kThreads];
    int32_t pairs[kThreads * kStripPairs];
    int32_t key_count, group_count, pair_count;
  };

  __device__ static State& state() {
    __shared__ State state;
    return state;
  }

  // A row whose bound has a lower rank cannot even tie with the threshold.
  __device__ uint32_t least_bound() const {
    return threshold_ ? rank_of(__double2float_rd(score_of(threshold_) + s_.terms[query_].y)) : 0;
  }

  // A bit for the first row of each pair that may reach the threshold, and was no seed.
  __device__ uint32_t surviving_pairs(int group, int strip) const {
    const Survivors& screen = s_.survivors;
    if (strip >= screen.strips) return 0;
    const Record record{screen.records[int64_t{strip} * screen.rows + query_]};
    const uint32_t least = least_bound(), best = 1 << 2 * record.best_pair();
    if (record.best_bound() < least) return 0;
    const Key key = record.best_key(strip * kStripFeatures);
    const bool seed =
        key == row_of(screen.group_bests, query_)[group] && key >= *row_of(screen.last_seed, query_);
    const uint32_t passing = passing_rows(table_, s_.masks, strip, query_);
    return (passing | passing >> 1) & (record.others_bound() >= least ? 0x5555 : best) & ~(seed ? best : 0);
  }

  // Each thread brings one strip.
  __device__ void take_strips(int group, int strip) {
    uint32_t pairs = surviving_pairs(group, strip);
    if (!__syncthreads_or(pairs)) return;
    if (threadIdx.x == 0) state().pair_count = 0;
    __syncthreads();
    for (int place = pairs ? atomicAdd(&state().pair_count, __popc(pairs)) : 0; pairs; pairs &= pairs - 1) {
      state().pairs[place++] = strip * kStripFeatures + __ffs(pairs) - 1;
    }
    __syncthreads();
    const WorseRow worse{table_};
    for (int first = 0, count = state().pair_count; first < count; first += kPairsBetweenSorts) {
      bool filled = false;
      for (int i = first + threadIdx.x / 32; i < min(count, first + kPairsBetweenSorts); i += kWarps) {
        const Key key = score_pair<kL2>(table_, s_, query_, state().pairs[i]);
        if (!key || worse(key, threshold_)) continue;
        const int place = atomicAdd(&state().key_count, 1);
        state().keys[place] = key;
        filled |= place >= enough_keys(s_.k) - 1;
      }
      if (!__syncthreads_or(filled)) continue;
      sort<kThreads>(state().keys, state().key_count, worse);
      threshold_ = state().keys[s_.k - 1];
      if (threadIdx.x == 0) state().key_count = s_.k;
      __syncthreads();
    }
  }

  const Table& table_;
  const Search& s_;
  int query_;
  Key threshold_;
};

template <bool kL2>
__global__ void __launch_bounds__(kThreads, kPackedBlocks ? 3 : 2)
    sweep_survivors(const __grid_constant__ Table table, const __grid_constant__ Search s) {
  follow_previous_kernel();
  Sweep<kL2>(table, s).run();
}

__global__ void __launch_bounds__(kSelectThreads, 2)
    select_best_rows(const __grid_constant__ Table table, const __grid_constant__ SelectRows s) {
  __shared__ Key keys[kSelectionKeys];
  follow_previous_kernel();
  const int query = blockIdx.x;
  const Key* source = row_of(s.source, query);
  const int found = select(
      keys, 0, s.source.row_stride, s.k, WorseRow{table}, [&](int i) { return source[i]; },
      [](Key key, int) { return key; });
  for (int i = threadIdx.x; i < s.k; i += kSelectThreads) {
    const Key key = i < found ? keys[i] : 0;
    if (s.winners.keys) {
      row_of(s.winners, query)[i] = key;
      continue;
    }
    const int64_t place = int64_t{query} * s.k + i;
    const Cell id = key ? table.cells[index_of(key)] : Cell{-1, 0, -1};
    const float score = key ? score_of(key) : isnan(s.terms[query].x) ? NAN : -INFINITY;
    s.scores[place] = table.metric == Metric::kL2 ? 0.f - score : score;
    s.ids[place] = table.string_ids ? id.length : id.key;
    for (int word = 0; word < s.id_words; ++word) {
      s.text[place * s.id_words + word] = 8 * word < id.length ? table.heap[id.start + word] : 0;
    }
  }
}

}  // namespace

cudaError_t score_seeds(const Target& target, const Table& table, const Search& s) {
  const Grid grid{dim3(s.survivors.rows, ceil_div<int>(s.seeds.row_stride, kWarps)), dim3(kThreads)};
  return launch(table.metric == Metric::kL2 ? score_seed<true> : score_seed<false>, target, grid, table, s);
}

cudaError_t score_survivors(const Target& target, const Table& table, const Search& s) {
  return launch(table.metric == Metric::kL2 ? sweep_survivors<true> : sweep_survivors<false>, target,
                {dim3(s.survivors.rows, s.parts), dim3(kThreads)}, table, s);
}

cudaError_t select_rows(const Target& target, const Table& table, const SelectRows& s) {
  return launch(select_best_rows, target, {dim3(s.rows), dim3(kSelectThreads)}, table, s);
}

}  // namespace fuseline
