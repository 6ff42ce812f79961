// One pass over each row: dequantise, add and normalise or activate, rotate, and quantise.
#include <omp.h>

#include "group.h"

namespace tvlt {
namespace {

constexpr int64_t kValuesPerThread = 16384;  // fewer are done before another thread has woken

// Calls work(row, scratch) for every row, with room for the row's groups in `scratch`.
template <class Work>
void for_each_row(const Matrix& matrix, int threads, Work work) {
  const int64_t groups = divide_up(matrix.width, kGroup);
  const Buffer<Group> scratch(threads * groups);
#pragma omp parallel num_threads(threads) if (matrix.rows * matrix.width > kValuesPerThread)
  {
    const FlushDenormals flush;
    Group* own = scratch.at(omp_get_thread_num() * groups);
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < matrix.rows; row++) work(row, own);
  }
}

// Quantises the row whose groups produce(index) returns.
template <class Produce>
INLINED void quantize_row(int64_t row, int64_t width, Group* scratch, const Quantized& out, Produce produce) {
  const int64_t groups = divide_up(width, kGroup);
  for (int64_t g = 0; g < groups; g++) scratch[g] = produce(g);
  Peak peak;
  for (int64_t g = 0; g < groups; g++) {
    const Group x = rotated(scratch[g]);
    peak.add(x);
    scratch[g] = x;
  }
  const float largest = peak.value();
  const __m512 gain = int8_gain(splat(largest));
  int8_t* target = out.values + row * groups * kGroup;
  for (int64_t g = 0; g < groups; g++) _mm512_storeu_si512(target + g * kGroup, to_int8(scratch[g], gain));
  out.scales[row] = largest / (127 * kRotationGain);
}

// x * sigmoid(x * (a + b x^2 + c x^4)), which is the form of all three GELUs.
INLINED __m512 gated(__m512 x, float a, float b, float c) {
  const __m512 square = _mm512_min_ps(x * x, splat(50));  // the gate is 0 or 1 by then, and a quartic would turn back
  __m512 slope = _mm512_fmadd_ps(square, splat(-kLog2E * c), splat(-kLog2E * b));
  slope = _mm512_fmadd_ps(square, slope, splat(-kLog2E * a));
  return x * _mm512_rcp14_ps(splat(1) + exp2(x * slope));
}

template <Activation activation>
INLINED __m512 activated(__m512 x) {
  if constexpr (activation == Activation::kGelu) return gated(x, 1.5950158f, 0.0740113f, -0.00070303f);  // to 3e-5
  if constexpr (activation == Activation::kGeluTanh) return gated(x, 1.5957691f, 0.0713548f, 0);
  if constexpr (activation == Activation::kQuickGelu) return gated(x, 1.702f, 0, 0);
  if constexpr (activation == Activation::kRelu) return _mm512_max_ps(splat(0), x);  // in this order NaN stays
  return x;
}

template <Activation activation>
void quantize_activated(const Matrix x, const Quantized out, int threads) {
  for_each_row(x, threads, [=](int64_t row, Group* scratch) {
    quantize_row(row, x.width, scratch, out, [&](int64_t g) {
      prefetch(x, row + 1, g * kGroup);
      Group values = load(x, row, g * kGroup, mask_of(x.width - g * kGroup));
      UNROLLED for (int v = 0; v < kVectors; v++)
        values[v] = activated<activation>(values[v]);
      return values;
    });
  });
}

// One group of the stream, which it also writes if there is a branch.
INLINED Group added(const Matrix& residual, const Matrix& branch, float* stream, int64_t row, int64_t column) {
  const uint64_t mask = mask_of(residual.width - column);
  prefetch(residual, row + 1, column);
  Group x = load(residual, row, column, mask);
  if (!branch.values) return x;
  prefetch(branch, row + 1, column);
  const Group other = load(branch, row, column, mask);
  UNROLLED for (int v = 0; v < kVectors; v++)
    x[v] += other[v];
  store(stream + row * residual.width + column, x, mask);
  return x;
}

}  // namespace

void quantize(const Matrix& x, Activation activation, const Quantized& out, int threads) {
  switch (activation) {
    case Activation::kNone:
      return quantize_activated<Activation::kNone>(x, out, threads);
    case Activation::kGelu:
      return quantize_activated<Activation::kGelu>(x, out, threads);
    case Activation::kGeluTanh:
      return quantize_activated<Activation::kGeluTanh>(x, out, threads);
    case Activation::kQuickGelu:
      return quantize_activated<Activation::kQuickGelu>(x, out, threads);
    case Activation::kRelu:
      return quantize_activated<Activation::kRelu>(x, out, threads);
  }
}

void add_dequantize(const Matrix& residual, const Matrix& branch, float* stream, int threads) {
  for_each_row(residual, threads, [=](int64_t row, Group*) {
    for (int64_t column = 0; column < residual.width; column += kGroup) added(residual, branch, stream, row, column);
  });
}

void add_norm_quantize(const Matrix& residual, const Matrix& branch, const Norm& norm, float* stream,
                       const Quantized& out, int threads) {
  const int64_t width = residual.width;
  const int64_t groups = divide_up(width, kGroup);
  for_each_row(residual, threads, [=](int64_t row, Group* scratch) {
    __m512 sum = _mm512_setzero_ps();
    for (int64_t g = 0; g < groups; g++) {
      const Group x = added(residual, branch, stream, row, g * kGroup);
      sum += (x[0] + x[1]) + (x[2] + x[3]);
      scratch[g] = x;
    }
    const __m512 mean = splat(_mm512_reduce_add_ps(sum) / width);

    Group squares = {};
    for (int64_t g = 0; g < groups; g++) {
      const uint64_t mask = mask_of(width - g * kGroup);
      UNROLLED for (int v = 0; v < kVectors; v++) {
        const __m512 centred = _mm512_maskz_sub_ps(lanes_of(mask, v), scratch[g][v], mean);
        squares[v] = _mm512_fmadd_ps(centred, centred, squares[v]);
        scratch[g][v] = centred;
      }
    }
    const float variance = _mm512_reduce_add_ps((squares[0] + squares[1]) + (squares[2] + squares[3])) / width;
    const __m512 rstd = splat(1 / __builtin_sqrtf(variance + norm.eps));

    quantize_row(row, width, scratch, out, [&](int64_t g) {
      const uint64_t mask = mask_of(width - g * kGroup);
      const Group weight = load(norm.weight + g * kGroup, mask);
      Group x = load(norm.bias + g * kGroup, mask);
      UNROLLED for (int v = 0; v < kVectors; v++)
        x[v] = _mm512_fmadd_ps(scratch[g][v] * rstd, weight[v], x[v]);
      return x;
    });
  });
}

}  // namespace tvlt
