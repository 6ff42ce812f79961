// What lies between the int8 matrix products of a transformer block. All of it needs AVX-512 VNNI.
// kernels/tvlt_kernels/ops/int8*.py hold the references, and check the arguments.
#pragma once

#include <cstdint>

namespace tvlt {

// Channels are rotated in groups of this many, and a row is filled up with zeros to a whole number of groups.
constexpr int64_t kGroup = 64;

// Floats, or, if there are scales, the int32 sums of a product: sum * row scale * column scale + bias.
struct Matrix {
  const void* values;
  int64_t rows;
  int64_t width;
  int64_t stride;
  const float* row_scales;
  const float* column_scales;
  const float* bias;  // may be null
};

// Rotated rows, each with the scale that brings it back.
struct Quantized {
  int8_t* values;
  float* scales;
};

struct Norm {
  const float* weight;
  const float* bias;
  float eps;
};

enum class Activation { kNone, kGelu, kGeluTanh, kQuickGelu, kRelu };

struct Attention {
  Matrix queries;  // [queries, heads * dim]
  Matrix kv;       // [tokens, 2 * heads * dim]
  const int32_t* cu_queries;
  const int32_t* cu_keys;
  int64_t sequences;
  int64_t heads;
  const float* key_bias;  // added to each key's scores; may be null
  float* out;
};

void quantize(const Matrix& x, Activation activation, const Quantized& out, int threads);

// stream = residual + branch.
void add_dequantize(const Matrix& residual, const Matrix& branch, float* stream, int threads);

// The same, and its LayerNorm quantised. If the branch has no values, `stream` is not written.
void add_norm_quantize(const Matrix& residual, const Matrix& branch, const Norm& norm, float* stream,
                       const Quantized& out, int threads);

void attention(const Attention& problem, int threads);

}  // namespace tvlt
