// The Python bindings. They take addresses, sizes and a stream handle, so one build works with every version
// of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "plan.h"

namespace py = pybind11;
using namespace py::literals;
using namespace sinbasis;

namespace {

using AddressAndStrides = std::pair<uintptr_t, std::vector<int64_t>>;

template <class T = float>
T* to_pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

TensorView to_view(const AddressAndStrides& tensor) {
  return {to_pointer<void>(tensor.first), tensor.second};
}

void run_plan(const Plan& plan, int64_t batch_size, int64_t channel_count, int dtype,
              const AddressAndStrides& input, const AddressAndStrides& output,
              const AddressAndStrides& saved_input, uintptr_t filters_ptr, int field_count,
              bool log_parameterized, uintptr_t spacing_ptr, bool has_spacing_per_sample, uintptr_t bias_ptr,
              uintptr_t partials_ptr, uintptr_t plane_sums_ptr, uintptr_t workspace_ptr, uintptr_t stream) {
  const Filters filters = {to_pointer(filters_ptr), field_count, log_parameterized, to_pointer(spacing_ptr),
                           has_spacing_per_sample};
  plan.run({batch_size, channel_count, Dtype(dtype), to_view(input), to_view(output), to_view(saved_input),
            filters, to_pointer(bias_ptr), to_pointer(partials_ptr), to_pointer(plane_sums_ptr),
            to_pointer<char>(workspace_ptr), to_pointer<void>(stream)});
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  py::register_local_exception<UnsupportedSizeError>(module, "UnsupportedSizeError");
  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init<int, const std::vector<int64_t>&, const std::vector<int64_t>&, bool, bool, bool>(),
           "device"_a, "size"_a, "stride"_a, "zero_padded"_a, "is_table"_a, "is_backward"_a)
      .def_property_readonly("pass_count", &Plan::get_pass_count)
      .def_property_readonly("chunk_count", &Plan::get_chunk_count)
      .def_property_readonly("temporary_bytes", &Plan::get_temporary_bytes)
      .def("get_workspace_bytes", &Plan::get_workspace_bytes, "plane_count"_a)
      .def("run", &run_plan, "batch_size"_a, "channel_count"_a, "dtype"_a, "input"_a, "output"_a,
           "saved_input"_a, "filters_ptr"_a, "field_count"_a, "log_parameterized"_a, "spacing_ptr"_a,
           "has_spacing_per_sample"_a, "bias_ptr"_a, "partials_ptr"_a, "plane_sums_ptr"_a, "workspace_ptr"_a,
           "stream"_a, py::call_guard<py::gil_scoped_release>());
}
