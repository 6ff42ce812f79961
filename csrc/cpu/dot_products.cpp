#include "dot_products.h"

#include "group.h"

namespace tvlt {
namespace {

constexpr int64_t kValuesPerThread = 65536;  // fewer are done before another thread has woken
constexpr uintptr_t kPrefetchBytes = 4096;   // the processor's own prefetcher stops at the end of each page

INLINED float dot_product(const uint16_t* vector, const float* query, int64_t width) {
  Group sums = {};
  for (int64_t column = 0; column < width; column += kGroup) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(vector + column) + kPrefetchBytes;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead));
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + 64));
    const uint64_t mask = mask_of(width - column);
    const Group weights = load(query + column, mask);
    UNROLLED for (int v = 0; v < kVectors; v++) {
      const __m256i halves = _mm256_maskz_loadu_epi16(lanes_of(mask, v), vector + column + kLanes * v);
      sums[v] = _mm512_fmadd_ps(_mm512_cvtph_ps(halves), weights[v], sums[v]);
    }
  }
  return _mm512_reduce_add_ps((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

}  // namespace

void dot_products(const uint16_t* vectors, int64_t rows, int64_t width, const float* query, float* out, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width > kValuesPerThread)
  for (int64_t row = 0; row < rows; row++) out[row] = dot_product(vectors + row * width, query, width);
}

}  // namespace tvlt
