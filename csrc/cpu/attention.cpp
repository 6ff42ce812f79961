// Flash attention whose two products are in int8, for one head of one sequence at a time.
//
// What keeps it accurate, without calibration:
// - Queries and keys are centred, rotated, and scaled token by token. The keys' centre cancels in the softmax, and
//   the queries' centre times a key is that key's bias, which stays in float32.
// - Probabilities are rounded to 8 bits under the largest in their own block of keys, so that one key that draws
//   most of the attention does not round all the others to zero.
// - Values are centred, and the result is divided by the sum of the probabilities before rounding. What is rounded
//   away then counts as the mean value, not as nothing.
#include <omp.h>

#include <cstring>
#include <deque>

#include "group.h"

namespace tvlt {
namespace {

constexpr int kRows = 6;         // queries in a tile: 6 x 4 sums, 4 operands and a broadcast fill the registers
constexpr int kPanelKeys = 64;   // keys in a tile
constexpr int kBlockPanels = 4;  // panels that share a scale for their probabilities
constexpr int kBlockKeys = kBlockPanels * kPanelKeys;
constexpr int kQuad = 4;  // VNNI sums the products of four bytes into each lane
constexpr int kCentreSamples = 64;
constexpr int kPrefetchRows = 12;
constexpr float kHidden = -1e30f;  // the bias of a key that does not exist; finite, so that differences are too
constexpr int kTicks = 32;         // the unit of scores: so many of them double a probability
constexpr int kByteStep = 128;     // a block's largest probability is 255 of these

// Four bytes for each of 64 keys or channels: the second operand of one step of a product.
struct Quads {
  __m512i vectors[kVectors];
};

struct Tile {
  __m512i sums[kRows][kVectors];
};

// tile += rows x columns, over `steps` quads. Of the two, VNNI takes one as unsigned and one as signed.
template <bool rows_are_unsigned>
INLINED void multiply(Tile& tile, const void* rows, int64_t row_bytes, const Quads* columns, int64_t steps) {
  for (int64_t step = 0; step < steps; step++) {
    __m512i column[kVectors];
    UNROLLED for (int v = 0; v < kVectors; v++)
      column[v] = columns[step].vectors[v];
    UNROLLED for (int r = 0; r < kRows; r++) {
      int32_t quad;
      std::memcpy(&quad, static_cast<const char*>(rows) + r * row_bytes + kQuad * step, kQuad);
      const __m512i row = _mm512_set1_epi32(quad);
      // With the intrinsic, GCC copies each sum to another register and back.
      UNROLLED for (int v = 0; v < kVectors; v++) {
        asm("vpdpbusd %2, %1, %0"
            : "+v"(tile.sums[r][v])
            : "v"(rows_are_unsigned ? row : column[v]), "v"(rows_are_unsigned ? column[v] : row));
      }
    }
  }
}

// 255 * kByteStep * 2 ** (-gap / kTicks) for 32 gaps, as int16: the fraction from a table, and the rest by a shift.
// A gap too large for an int32 converts to -2 ** 31, which is then read as 2 ** 15, and so gives 0 too.
INLINED __m512i probabilities_of(__m512 first_gaps, __m512 second_gaps) {
  alignas(64) static constexpr int16_t kPowers[kTicks] = {
      32640, 31941, 31256, 30586, 29931, 29290, 28662, 28048, 27447, 26859, 26283, 25720, 25169, 24630, 24102, 23585,
      23080, 22585, 22101, 21628, 21164, 20711, 20267, 19833, 19408, 18992, 18585, 18187, 17797, 17416, 17043, 16677};
  const __m512i gaps = _mm512_packs_epi32(_mm512_cvtps_epi32(first_gaps), _mm512_cvtps_epi32(second_gaps));
  return _mm512_srlv_epi16(_mm512_permutexvar_epi16(gaps, _mm512_load_si512(kPowers)), _mm512_srli_epi16(gaps, 5));
}

// One head's channels of one sequence's rows.
struct Slice {
  Matrix matrix;
  int64_t first_row;
  int64_t rows;
  int64_t first_column;
  int64_t dim;

  INLINED Group group(int64_t row, int64_t g) const {
    prefetch(matrix, first_row + row + kPrefetchRows, first_column + g * kGroup);
    return load(matrix, first_row + row, first_column + g * kGroup, mask_of(dim - g * kGroup));
  }

  INLINED Group centred(int64_t row, int64_t g, const Group& centre) const {
    Group x = group(row, g);
    UNROLLED for (int v = 0; v < kVectors; v++)
      x[v] -= centre[v];
    return x;
  }

  // The mean of a few rows. Any centre gives the same attention, but for rounding.
  Group centre(int64_t g) const {
    const int64_t samples = smaller(rows, kCentreSamples);
    Group sum = {};
    for (int64_t sample = 0; sample < samples; sample++) {
      const Group x = group(sample * rows / samples, g);
      UNROLLED for (int v = 0; v < kVectors; v++)
        sum[v] += x[v];
    }
    UNROLLED for (int v = 0; v < kVectors; v++)
      sum[v] /= splat(samples);
    return sum;
  }
};

// What one thread needs for a head. Its keys and values, in int8, stay in the second-level cache.
class Head {
 public:
  Head(int64_t dim, int64_t max_keys)
      : dim_(dim),
        groups_(divide_up(dim, kGroup)),
        steps_(groups_ * kGroup / kQuad),
        room_(divide_up(max_keys, kPanelKeys) * kPanelKeys),
        keys_(room_ / kPanelKeys * steps_),
        key_scales_(room_),
        key_bias_(room_),
        values_(groups_ * room_ / kQuad),
        value_centre_(groups_),
        value_scales_(groups_),
        query_centre_(groups_),
        key_centre_(groups_),
        scratch_(groups_),
        queries_(kRows * groups_ * kGroup),
        mixed_(kRows * groups_) {}

  void prepare(const Slice& queries, const Slice& keys, const Slice& values, const float* key_bias) {
    key_count_ = keys.rows;
    for (int64_t g = 0; g < groups_; g++) {
      *query_centre_.at(g) = queries.centre(g);
      *key_centre_.at(g) = keys.centre(g);
      pack_values(values, g);
    }
    pack_keys(keys, key_bias);
  }

  // For up to kRows queries from `first`. `out` is where the first of them goes.
  void attend(const Slice& queries, int64_t first, float* out, int64_t out_stride) {
    const int64_t count = smaller(kRows, queries.rows - first);
    for (int r = 0; r < kRows; r++) {
      pack_query(queries, first + smaller(r, count - 1), r);
      totals_[r] = _mm512_setzero_ps();
      for (int64_t g = 0; g < groups_; g++) *mixed_.at(r * groups_ + g) = Group{};
    }
    running_tops_ = splat(2 * kHidden);
    for (int64_t key = 0; key < key_count_; key += kBlockKeys) {
      const int64_t keys = smaller(kBlockKeys, key_count_ - key);
      score(key, divide_up(keys, kPanelKeys));
      rescale();
      exponentiate(divide_up(keys, kPanelKeys));
      mix(key, keys);
    }
    for (int r = 0; r < count; r++) write(r, out + r * out_stride);
  }

 private:
  float score_scale() const { return kTicks * kLog2E / __builtin_sqrtf(dim_); }

  void pack_keys(const Slice& keys, const float* key_bias) {
    const int64_t panels = divide_up(key_count_, kPanelKeys);
    nan_if_any_key_is_ = 0;
    std::memset(keys_.at((panels - 1) * steps_), 0, steps_ * sizeof(Quads));
    for (int64_t key = 0; key < key_count_; key++) {
      Peak peak;
      __m512 bias = _mm512_setzero_ps();
      for (int64_t g = 0; g < groups_; g++) {
        const Group x = keys.centred(key, g, *key_centre_.at(g));
        UNROLLED for (int v = 0; v < kVectors; v++)
          bias = _mm512_fmadd_ps(x[v], (*query_centre_.at(g))[v], bias);
        peak.add(*scratch_.at(g) = rotated(x));
      }
      const float largest = peak.value();
      nan_if_any_key_is_ += largest * 0;  // its scores alone would only give it no weight
      *key_scales_.at(key) = largest / (127 * kRotationGain);
      const float own_bias = key_bias ? key_bias[key] * (kTicks * kLog2E) : 0;
      *key_bias_.at(key) = _mm512_reduce_add_ps(bias) * score_scale() + own_bias;

      char* column = reinterpret_cast<char*>(keys_.at(key / kPanelKeys * steps_)) + key % kPanelKeys * kQuad;
      for (int64_t g = 0; g < groups_; g++) {
        alignas(64) char bytes[kGroup];
        const __m512i as_signed = to_int8(*scratch_.at(g), int8_gain(splat(largest)));
        _mm512_store_si512(bytes, _mm512_xor_si512(as_signed, _mm512_set1_epi8(-128)));  // adds 128
        UNROLLED for (int step = 0; step < kGroup / kQuad; step++) {
          std::memcpy(column + (g * kGroup / kQuad + step) * sizeof(Quads), bytes + kQuad * step, kQuad);
        }
      }
    }
    for (int64_t key = key_count_; key < panels * kPanelKeys; key++) {
      *key_scales_.at(key) = 0;
      *key_bias_.at(key) = kHidden;
    }
  }

  // With a scale for each channel.
  void pack_values(const Slice& values, int64_t g) {
    const Group centre = *value_centre_.at(g) = values.centre(g);
    Group peaks = {};
    for (int64_t key = 0; key < key_count_; key++) {
      const Group x = values.centred(key, g, centre);
      UNROLLED for (int v = 0; v < kVectors; v++)
        peaks[v] = larger_magnitude(peaks[v], x[v]);
    }
    Group gains;
    UNROLLED for (int v = 0; v < kVectors; v++) {
      gains[v] = int8_gain(peaks[v]);
      (*value_scales_.at(g))[v] = peaks[v] / splat(127);
    }
    for (int64_t key = 0; key < key_count_; key += kQuad) {
      Quads quads = {};
      for (int byte = 0; byte < smaller(kQuad, key_count_ - key); byte++) {
        const Group x = values.centred(key + byte, g, centre);
        UNROLLED for (int v = 0; v < kVectors; v++) {
          const __m512i whole = _mm512_cvtps_epi32(x[v] * gains[v]) & _mm512_set1_epi32(0xff);
          quads.vectors[v] |= _mm512_sllv_epi32(whole, _mm512_set1_epi32(8 * byte));
        }
      }
      *values_.at((g * room_ + key) / kQuad) = quads;
    }
  }

  INLINED void pack_query(const Slice& queries, int64_t row, int r) {
    Peak peak;
    for (int64_t g = 0; g < groups_; g++) {
      peak.add(*scratch_.at(g) = rotated(queries.centred(row, g, *query_centre_.at(g))));
    }
    const float largest = peak.value();
    __m512i sum = _mm512_setzero_si512();
    for (int64_t g = 0; g < groups_; g++) {
      const __m512i bytes = to_int8(*scratch_.at(g), int8_gain(splat(largest)));
      _mm512_store_si512(queries_.at((r * groups_ + g) * kGroup), bytes);
      sum = _mm512_dpbusd_epi32(sum, _mm512_set1_epi8(-128), bytes);
    }
    query_scales_[r] = largest / (127 * kRotationGain) * score_scale();
    query_offsets_[r] = -_mm512_reduce_add_epi32(sum);  // takes the 128 off the keys again
  }

  // Each of the next four is a short loop of its own over a block, which the processor overlaps well. In one
  // long chain, from a score to its byte, most of the time would go into waiting.
  NOT_INLINED void score(int64_t first_key, int64_t panels) {
    for (int r = 0; r < kRows; r++) lane_tops_[r] = splat(kHidden);
    for (int64_t panel = 0; panel < panels; panel++) {
      Tile tile;
      UNROLLED for (int r = 0; r < kRows; r++) {
        UNROLLED for (int v = 0; v < kVectors; v++)
          tile.sums[r][v] = _mm512_set1_epi32(query_offsets_[r]);
      }
      const int64_t key = first_key + panel * kPanelKeys;
      multiply<false>(tile, queries_.at(0), groups_ * kGroup, keys_.at(key / kPanelKeys * steps_), steps_);

      const Group* key_scales = reinterpret_cast<const Group*>(key_scales_.at(key));
      const Group* key_bias = reinterpret_cast<const Group*>(key_bias_.at(key));
      UNROLLED for (int r = 0; r < kRows; r++) {
        Group x;
        UNROLLED for (int v = 0; v < kVectors; v++) {
          const __m512 scaled = _mm512_cvtepi32_ps(tile.sums[r][v]) * (*key_scales)[v];
          scores_[panel][r][v] = x[v] = _mm512_fmadd_ps(scaled, splat(query_scales_[r]), (*key_bias)[v]);
        }
        const __m512 top = _mm512_max_ps(_mm512_max_ps(x[0], x[1]), _mm512_max_ps(x[2], x[3]));
        lane_tops_[r] = _mm512_max_ps(lane_tops_[r], top);
      }
    }
  }

  INLINED void rescale() {
    __m512 tops = splat(kHidden);
    UNROLLED for (int r = 0; r < kRows; r++) {
      tops = _mm512_mask_mov_ps(tops, 1 << r, splat(_mm512_reduce_max_ps(lane_tops_[r])));
    }
    const __m512 running = _mm512_max_ps(running_tops_, tops);
    _mm512_store_ps(tops_, tops);
    _mm512_store_ps(decays_, exp2((running_tops_ - running) * splat(1.0f / kTicks)));
    _mm512_store_ps(gains_, exp2((tops - running) * splat(1.0f / kTicks)));
    running_tops_ = running;
  }

  NOT_INLINED void exponentiate(int64_t panels) {
    const __m512i ones = _mm512_set1_epi16(1);
    const __m512i to_byte = _mm512_set1_epi16(32768 / kByteStep);  // as the factor of a rounding multiplication
    __m512i totals[kRows] = {};
    for (int64_t panel = 0; panel < panels; panel++) {
      UNROLLED for (int r = 0; r < kRows; r++) {
        const Group& scores = scores_[panel][r];
        const __m512 top = splat(tops_[r]);
        const __m512i low = probabilities_of(top - scores[0], top - scores[1]);
        const __m512i high = probabilities_of(top - scores[2], top - scores[3]);
        totals[r] = _mm512_dpwssd_epi32(_mm512_dpwssd_epi32(totals[r], low, ones), high, ones);
        const __m512i bytes =
            _mm512_packus_epi16(_mm512_mulhrs_epi16(low, to_byte), _mm512_mulhrs_epi16(high, to_byte));
        probabilities_[r][panel] = in_order(bytes);
      }
    }
    UNROLLED for (int r = 0; r < kRows; r++) {
      const __m512 block = _mm512_cvtepi32_ps(totals[r]) * splat(gains_[r]);
      totals_[r] = _mm512_fmadd_ps(totals_[r], splat(decays_[r]), block);
    }
  }

  NOT_INLINED void mix(int64_t first_key, int64_t keys) {
    for (int64_t g = 0; g < groups_; g++) {
      Tile tile = {};
      const Quads* values = values_.at((g * room_ + first_key) / kQuad);
      multiply<true>(tile, probabilities_, kBlockKeys, values, divide_up(keys, kQuad));
      UNROLLED for (int r = 0; r < kRows; r++) {
        Group& mixed = *mixed_.at(r * groups_ + g);
        UNROLLED for (int v = 0; v < kVectors; v++) {
          const __m512 block = _mm512_cvtepi32_ps(tile.sums[r][v]) * splat(gains_[r]);
          mixed[v] = _mm512_fmadd_ps(mixed[v], splat(decays_[r]), block);
        }
      }
    }
  }

  INLINED void write(int r, float* out) const {
    const __m512 share = splat(kByteStep / _mm512_reduce_add_ps(totals_[r]) + nan_if_any_key_is_);
    for (int64_t g = 0; g < groups_; g++) {
      Group x = *mixed_.at(r * groups_ + g);
      UNROLLED for (int v = 0; v < kVectors; v++) {
        x[v] = _mm512_fmadd_ps(x[v] * share, (*value_scales_.at(g))[v], (*value_centre_.at(g))[v]);
      }
      store(out + g * kGroup, x, mask_of(dim_ - g * kGroup));
    }
  }

  const int64_t dim_;
  const int64_t groups_;  // of channels
  const int64_t steps_;   // quads of channels
  const int64_t room_;    // for keys
  int64_t key_count_ = 0;
  float nan_if_any_key_is_ = 0;

  Buffer<Quads> keys_;  // [panels, steps]
  Buffer<float> key_scales_;
  Buffer<float> key_bias_;
  Buffer<Quads> values_;  // [groups, room / 4]
  Buffer<Group> value_centre_;
  Buffer<Group> value_scales_;
  Buffer<Group> query_centre_;
  Buffer<Group> key_centre_;
  Buffer<Group> scratch_;

  Buffer<int8_t> queries_;  // [kRows, groups * 64]
  Buffer<Group> mixed_;     // [kRows, groups]
  float query_scales_[kRows];
  int32_t query_offsets_[kRows];

  // The online softmax. `totals_` and `mixed_` are relative to the highest score so far, which has a lane a query.
  __m512 running_tops_;
  __m512 totals_[kRows];  // spread over the lanes

  // Of the current block, whose probabilities are relative to its own highest score.
  Group scores_[kBlockPanels][kRows];
  __m512 lane_tops_[kRows];
  alignas(64) float tops_[kLanes];
  alignas(64) float decays_[kLanes];  // from the last running top to the new one
  alignas(64) float gains_[kLanes];   // from the block's top to that
  __m512i probabilities_[kRows][kBlockPanels];
};

// Does one of `shares` equal shares of a head's queries.
void attend_share(const Attention& problem, Head& head, int64_t sequence, int64_t index, int64_t share,
                  int64_t shares) {
  const int64_t width = problem.queries.width;
  const int64_t dim = width / problem.heads;
  const auto slice = [&](const Matrix& matrix, const int32_t* bounds, int64_t first_column) {
    return Slice{matrix, bounds[sequence], bounds[sequence + 1] - bounds[sequence], first_column + index * dim, dim};
  };
  const Slice queries = slice(problem.queries, problem.cu_queries, 0);
  const Slice keys = slice(problem.kv, problem.cu_keys, 0);
  const int64_t tiles = divide_up(queries.rows, kRows);
  const int64_t begin = tiles * share / shares * kRows;
  const int64_t end = smaller(tiles * (share + 1) / shares * kRows, queries.rows);
  if (begin >= end) return;

  float* out = problem.out + queries.first_row * width + queries.first_column;
  if (keys.rows == 0) {
    for (int64_t row = begin; row < end; row++) std::memset(out + row * width, 0, dim * sizeof(float));
    return;
  }
  const float* key_bias = problem.key_bias ? problem.key_bias + keys.first_row : nullptr;
  head.prepare(queries, keys, slice(problem.kv, problem.cu_keys, width), key_bias);
  for (int64_t row = begin; row < end; row += kRows) head.attend(queries, row, out + row * width, width);
}

// Into how many shares to cut each head, so that no thread is left idle. Each share packs the keys again.
int64_t count_shares(int64_t heads, int threads) { return heads % threads == 0 ? 1 : divide_up(2 * threads, heads); }

}  // namespace

void attention(const Attention& problem, int threads) {
  const int64_t heads = problem.sequences * problem.heads;
  if (heads == 0) return;
  int64_t max_keys = 0;
  for (int64_t sequence = 0; sequence < problem.sequences; sequence++) {
    const int64_t keys = problem.cu_keys[sequence + 1] - problem.cu_keys[sequence];
    max_keys = keys > max_keys ? keys : max_keys;
  }
  std::deque<Head> own_heads;
  for (int thread = 0; thread < threads; thread++)
    own_heads.emplace_back(problem.queries.width / problem.heads, max_keys);

  const int64_t shares = count_shares(heads, threads);
#pragma omp parallel num_threads(threads)
  {
    const FlushDenormals flush;
    Head& head = own_heads[omp_get_thread_num()];
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < heads * shares; task++) {
      const int64_t index = task / shares;
      attend_share(problem, head, index / problem.heads, index % problem.heads, task % shares, shares);
    }
  }
}

}  // namespace tvlt
