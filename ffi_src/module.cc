#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "cpu_handler.h"
#include "handlers.h"
#include "libraries.h"

namespace nb = nanobind;

namespace {

nb::dict Stages(XLA_FFI_Handler* initialize, XLA_FFI_Handler* execute) {
  nb::dict stages;
  stages["initialize"] = nb::capsule(reinterpret_cast<void*>(initialize));
  stages["execute"] = nb::capsule(reinterpret_cast<void*>(execute));
  return stages;
}

void SetLoader(nb::callable load) {
  sbgemm::SetCpuLoader([load = load.release()](auto code, auto processor, auto digest) {
    nb::gil_scoped_acquire interpreter;
    try {
      load(nb::bytes(code.data(), code.size()), std::string(processor), std::string(digest));
    } catch (const nb::python_error& error) {
      throw std::runtime_error(nb::str(error.value()).c_str());
    }
  });
}

}  // namespace

NB_MODULE(_native, module) {
  using namespace sbgemm;
  module.attr("ffi_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("open_driver", &OpenDriver);
  module.def("open_cublas", &OpenCublas);
  module.def("kernel_handler", [] { return Stages(SbgemmKernelInitialize, SbgemmKernelExecute); });
  module.def("cublas_handler", [] { return Stages(SbgemmCublasInitialize, SbgemmCublasExecute); });
  module.def("geam_handler", [] { return Stages(SbgemmCublasInitialize, SbgemmGeamExecute); });
  module.def("cpu_handler", [] { return nb::capsule(reinterpret_cast<void*>(SbgemmCpuExecute)); });
  module.def("set_cpu_loader", &SetLoader);
  module.def("add_cpu_kernel", &AddCpuKernel);
}
