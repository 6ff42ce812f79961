// Takes addresses, not tensors, so that it need not link libtorch. Python checks the arguments and the processor.
// This file alone is compiled without AVX-512, so the module can be imported anywhere.
#include <pybind11/pybind11.h>

#include <tuple>

#include "../address.h"
#include "dot_products.h"
#include "int8.h"

namespace {

using tvlt::Address;

// The fields of a Matrix, in their order.
using MatrixFields = std::tuple<uintptr_t, int64_t, int64_t, int64_t, uintptr_t, uintptr_t, uintptr_t>;

tvlt::Matrix matrix(const MatrixFields& fields) {
  const auto [values, rows, width, stride, row_scales, column_scales, bias] = fields;
  return {Address{values}, rows, width, stride, Address{row_scales}, Address{column_scales}, Address{bias}};
}

void quantize(MatrixFields x, int activation, uintptr_t values, uintptr_t scales, int threads) {
  tvlt::quantize(matrix(x), static_cast<tvlt::Activation>(activation), {Address{values}, Address{scales}}, threads);
}

void add_dequantize(MatrixFields residual, MatrixFields branch, uintptr_t stream, int threads) {
  tvlt::add_dequantize(matrix(residual), matrix(branch), Address{stream}, threads);
}

void add_norm_quantize(MatrixFields residual, MatrixFields branch, uintptr_t weight, uintptr_t bias, float eps,
                       uintptr_t stream, uintptr_t values, uintptr_t scales, int threads) {
  tvlt::add_norm_quantize(matrix(residual), matrix(branch), {Address{weight}, Address{bias}, eps}, Address{stream},
                          {Address{values}, Address{scales}}, threads);
}

void attention(MatrixFields queries, MatrixFields kv, uintptr_t cu_queries, uintptr_t cu_keys, int64_t sequences,
               int64_t heads, uintptr_t key_bias, uintptr_t out, int threads) {
  tvlt::attention({matrix(queries), matrix(kv), Address{cu_queries}, Address{cu_keys}, sequences, heads,
                   Address{key_bias}, Address{out}},
                  threads);
}

void dot_products(uintptr_t vectors, int64_t rows, int64_t width, uintptr_t query, uintptr_t out, int threads) {
  tvlt::dot_products(Address{vectors}, rows, width, Address{query}, Address{out}, threads);
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("quantize", &quantize, without_gil);
  module.def("add_dequantize", &add_dequantize, without_gil);
  module.def("add_norm_quantize", &add_norm_quantize, without_gil);
  module.def("attention", &attention, without_gil);
  module.def("dot_products", &dot_products, without_gil);
}
