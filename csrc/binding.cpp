// Takes addresses and a stream, not tensors, so that it need not link libtorch. Python checks the arguments.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "address.h"
#include "log_mel.h"

namespace {

using tvlt::Address;

void log_mel(uintptr_t waveforms, uintptr_t lengths, int64_t clips, int64_t samples, bool reflects,
             uintptr_t workspace, uintptr_t mel, std::array<uintptr_t, 6> tables, int device, uintptr_t stream) {
  tvlt::log_mel({Address{waveforms}, Address{lengths}, clips, samples, reflects, Address{workspace}, Address{mel}},
                {Address{tables[0]}, Address{tables[1]}, Address{tables[2]}, Address{tables[3]},
                 Address{tables[4]}, Address{tables[5]}},
                device, Address{stream});
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.def("log_mel", &log_mel, pybind11::call_guard<pybind11::gil_scoped_release>());
  module.attr("WORKSPACE_FLOATS_PER_CLIP") = tvlt::kMeanParts + 1;
}
