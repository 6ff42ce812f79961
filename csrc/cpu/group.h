// A group of 64 channels in four AVX-512 registers, and what the kernels do with one.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <new>

#include "int8.h"

#define UNROLLED _Pragma("GCC unroll 16")
#define INLINED inline __attribute__((always_inline))
#define NOT_INLINED __attribute__((noinline))

namespace tvlt {
namespace {  // nothing that is compiled for AVX-512 may be shared with the binding, which runs on any processor

constexpr int kLanes = 16;
constexpr int kVectors = kGroup / kLanes;
constexpr float kLog2E = 1.44269504f;
constexpr float kRotationGain = 8;  // `rotated` leaves out the 1 / sqrt(64) that would make it orthogonal

INLINED int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINED int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINED __m512 splat(float value) { return _mm512_set1_ps(value); }

// Uninitialised. Made before a parallel region, out of which std::bad_alloc could not be thrown.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data_, kAlignment); }
  T* at(int64_t index) const { return data_ + index; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* data_;
};

// Denormal numbers, which the exponentials would give, are a hundred times slower on some processors.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
};

struct Group {
  __m512 vectors[kVectors];
  INLINED __m512& operator[](int index) { return vectors[index]; }
  INLINED const __m512& operator[](int index) const { return vectors[index]; }
};

// A bit for each channel of a group that starts `remaining` channels before the end of a row.
INLINED uint64_t mask_of(int64_t remaining) { return remaining >= kGroup ? ~0ull : (1ull << remaining) - 1; }
INLINED __mmask16 lanes_of(uint64_t mask, int vector) { return static_cast<__mmask16>(mask >> (kLanes * vector)); }

// Channels outside the mask are not read, and are zero.
INLINED Group load(const float* source, uint64_t mask) {
  Group x;
  UNROLLED for (int v = 0; v < kVectors; v++)
    x[v] = _mm512_maskz_loadu_ps(lanes_of(mask, v), source + kLanes * v);
  return x;
}

INLINED void store(float* target, const Group& x, uint64_t mask) {
  UNROLLED for (int v = 0; v < kVectors; v++)
    _mm512_mask_storeu_ps(target + kLanes * v, lanes_of(mask, v), x[v]);
}

INLINED const float* address(const Matrix& matrix, int64_t row, int64_t column) {
  return static_cast<const float*>(matrix.values) + row * matrix.stride + column;  // an int32 has the same size
}

// Asks for a group of a later row. Rows that a product has just written have left the core's own caches.
INLINED void prefetch(const Matrix& matrix, int64_t row, int64_t column) {
  const float* ahead = address(matrix, smaller(row, matrix.rows - 1), column);
  UNROLLED for (int v = 0; v < kVectors; v++)
    __builtin_prefetch(ahead + kLanes * v, 0, 2);
}

INLINED Group load(const Matrix& matrix, int64_t row, int64_t column, uint64_t mask) {
  Group x = load(address(matrix, row, column), mask);
  if (!matrix.row_scales) return x;
  const __m512 row_scale = splat(matrix.row_scales[row]);
  const Group column_scales = load(matrix.column_scales + column, mask);
  const Group bias = matrix.bias ? load(matrix.bias + column, mask) : Group{};
  UNROLLED for (int v = 0; v < kVectors; v++) {
    const __m512 sums = _mm512_cvtepi32_ps(_mm512_castps_si512(x[v]));
    x[v] = _mm512_fmadd_ps(sums, row_scale * column_scales[v], bias[v]);
  }
  return x;
}

// Fixed changes of sign, and then the Walsh-Hadamard transform.
INLINED Group rotated(Group x) {
  const __m512 signs = _mm512_setr_ps(1, 1, 1, -1, 1, 1, 1, -1, 1, 1, 1, -1, -1, -1, -1, 1);
  const auto minus_in = [](__mmask16 lanes) { return _mm512_mask_mov_ps(splat(1), lanes, splat(-1)); };
  UNROLLED for (int v = 0; v < kVectors; v++) {
    __m512 y = x[v] * (v == 3 ? -signs : signs);
    y = _mm512_fmadd_ps(y, minus_in(0xaaaa), _mm512_permute_ps(y, 0b10110001));
    y = _mm512_fmadd_ps(y, minus_in(0xcccc), _mm512_permute_ps(y, 0b01001110));
    y = _mm512_fmadd_ps(y, minus_in(0xf0f0), _mm512_shuffle_f32x4(y, y, 0b10110001));
    x[v] = _mm512_fmadd_ps(y, minus_in(0xff00), _mm512_shuffle_f32x4(y, y, 0b01001110));
  }
  const Group pairs = {{x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]}};
  return {{pairs[0] + pairs[2], pairs[1] + pairs[3], pairs[0] - pairs[2], pairs[1] - pairs[3]}};
}

// Compared as integers, among which NaN is the largest, so that it is passed on.
INLINED __m512 larger_magnitude(__m512 magnitude, __m512 x) {
  const __m512i bits = _mm512_max_epi32(_mm512_castps_si512(magnitude), _mm512_castps_si512(_mm512_abs_ps(x)));
  return _mm512_castsi512_ps(bits);
}

// The largest magnitude among all the groups that it has been shown.
class Peak {
 public:
  INLINED void add(const Group& x) {
    UNROLLED for (int v = 0; v < kVectors; v++)
      lanes_ = larger_magnitude(lanes_, x[v]);
  }
  INLINED float value() const {
    const int bits = _mm512_reduce_max_epi32(_mm512_castps_si512(lanes_));
    return _mm_cvtss_f32(_mm_castsi128_ps(_mm_cvtsi32_si128(bits)));
  }

 private:
  __m512 lanes_ = _mm512_setzero_ps();
};

// What brings magnitudes up to `peak` into int8. The floor keeps a row of zeros from 0 * inf.
INLINED __m512 int8_gain(__m512 peak) { return splat(127) / _mm512_max_ps(peak, splat(1e-30f)); }

// AVX-512 packs within each 128 bits. This puts the 64 bytes back in order.
INLINED __m512i in_order(__m512i packed) {
  return _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), packed);
}

INLINED __m512i to_int8(const Group& x, __m512 gain) {
  __m512i whole[kVectors];
  UNROLLED for (int v = 0; v < kVectors; v++)
    whole[v] = _mm512_cvtps_epi32(x[v] * gain);
  return in_order(_mm512_packs_epi16(_mm512_packs_epi32(whole[0], whole[1]), _mm512_packs_epi32(whole[2], whole[3])));
}

// 2 ** x within 8e-5, from a minimax cubic on x's fraction.
INLINED __m512 exp2(__m512 x) {
  const __m512 fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF);
  __m512 power = _mm512_fmadd_ps(fraction, splat(0.0780245f), splat(0.2260672f));
  power = _mm512_fmadd_ps(fraction, power, splat(0.6958335f));
  power = _mm512_fmadd_ps(fraction, power, splat(0.9999252f));
  return _mm512_scalef_ps(power, x);
}

}  // namespace
}  // namespace tvlt
