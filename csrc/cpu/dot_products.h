// The scan of a search index. It needs AVX-512; kernels/tvlt_kernels/ops/dot_products.py holds the reference.
#pragma once

#include <cstdint>

namespace tvlt {

// out[row] = vectors[row] . query, for contiguous float16 vectors, summed in float32.
void dot_products(const uint16_t* vectors, int64_t rows, int64_t width, const float* query, float* out, int threads);

}  // namespace tvlt
