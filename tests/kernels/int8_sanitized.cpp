// Runs the CPU kernels on seeded shapes, for AddressSanitizer and UBSan. They do not see masked loads and stores, so
// each argument also ends where a page that may not be touched begins.
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "cpu/dot_products.h"
#include "cpu/int8.h"

namespace {

std::mt19937 generator(0);
int64_t between(int64_t low, int64_t high) { return low + generator() % (high - low + 1); }

template <class T>
T* guarded(int64_t count, float low, float high) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t bytes = (count * sizeof(T) + page - 1) / page * page;
  char* start =
      static_cast<char*>(mmap(nullptr, bytes + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(start + bytes, page, PROT_NONE);
  T* values = reinterpret_cast<T*>(start + bytes) - count;
  std::uniform_real_distribution<float> uniform(low, high);
  for (int64_t i = 0; i < count; i++) values[i] = static_cast<T>(uniform(generator));
  return values;
}

float* floats(int64_t count) { return guarded<float>(count, -1, 1); }

float* unwritten(int64_t count) {
  float* values = floats(count);
  std::fill(values, values + count, NAN);
  return values;
}

tvlt::Matrix matrix(int64_t rows, int64_t width, bool is_product) {
  const int64_t stride = width + between(0, 1) * 5;
  const int64_t count = rows ? (rows - 1) * stride + width : 0;
  if (!is_product) return {floats(count), rows, width, stride, nullptr, nullptr, nullptr};
  const float* bias = between(0, 1) ? floats(width) : nullptr;
  return {guarded<int32_t>(count, -9, 9), rows, width, stride, floats(rows), floats(width), bias};
}

int64_t count_unwritten(const float* values, int64_t count) {
  int64_t found = 0;
  for (int64_t i = 0; i < count; i++) found += std::isnan(values[i]);
  return found;
}

int64_t try_rows(int threads) {
  const int64_t rows = between(0, 120);
  const int64_t width = between(1, 260);
  const tvlt::Quantized out{guarded<int8_t>(rows * ((width + 63) / 64 * 64), 0, 1), unwritten(rows)};
  tvlt::quantize(matrix(rows, width, between(0, 1)), static_cast<tvlt::Activation>(between(0, 4)), out, threads);
  float* stream = unwritten(rows * width);
  tvlt::add_dequantize(matrix(rows, width, false), matrix(rows, width, true), stream, threads);
  const int64_t missed = count_unwritten(out.scales, rows) + count_unwritten(stream, rows * width);
  const tvlt::Matrix branch = between(0, 1) ? matrix(rows, width, true) : tvlt::Matrix{};
  const tvlt::Norm norm{floats(width), floats(width), 1e-6f};
  tvlt::add_norm_quantize(matrix(rows, width, false), branch, norm, branch.values ? stream : nullptr, out, threads);
  return missed;
}

const int32_t* bounds(int64_t sequences, const std::vector<int>& lengths) {
  int32_t* ends = guarded<int32_t>(sequences + 1, 0, 0.5f);
  for (int64_t i = 0; i < sequences; i++) ends[i + 1] = ends[i] + lengths[between(0, lengths.size() - 1)];
  return ends;
}

int64_t try_attention(int threads) {
  const int64_t sequences = between(0, 3);
  const int64_t heads = between(1, 3);
  const int64_t width = heads * (between(0, 1) ? 64 : between(1, 140));
  const int32_t* cu_queries = bounds(sequences, {0, 1, 5, 6, 7, 13});
  const int32_t* cu_keys = bounds(sequences, {0, 1, 3, 4, 63, 64, 65, 255, 256, 257, 322});
  const int64_t queries = cu_queries[sequences];
  const int64_t keys = cu_keys[sequences];
  float* out = unwritten(queries * width);
  tvlt::attention({matrix(queries, width, between(0, 1)), matrix(keys, 2 * width, between(0, 1)), cu_queries, cu_keys,
                   sequences, heads, between(0, 1) ? floats(keys) : nullptr, out},
                  threads);
  return count_unwritten(out, queries * width);
}

int64_t try_dot_products(int threads) {
  const int64_t rows = between(0, 400);
  const int64_t width = between(1, 260);
  float* out = unwritten(rows);
  tvlt::dot_products(guarded<uint16_t>(rows * width, 0, 15360), rows, width, floats(width), out, threads);  // 0 to 1
  return count_unwritten(out, rows);
}

}  // namespace

int main() {
  int64_t missed = 0;
  for (int trial = 0; trial < 150; trial++) {
    const int threads = 1 + trial % 3;
    missed += try_rows(threads) + try_attention(threads) + try_dot_products(threads);
  }
  std::printf("%ld outputs were not written\n", missed);
}
