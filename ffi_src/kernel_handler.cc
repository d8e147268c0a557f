// Launches the kernel that a call carries. Its one parameter is `Arguments` of layout.cuh.
#include <cstdint>
#include <map>
#include <mutex>
#include <string_view>

#include "axes.h"
#include "handlers.h"
#include "libraries.h"

namespace sbgemm {
namespace {

struct LoadedKernel {
  std::string cubin;  // The driver reads it again for each new context.
  Kernel kernel = nullptr;
  std::map<Context, Function> functions;
};

Function Load(Context context, std::string_view digest, std::string_view cubin,
              int32_t shared_bytes) {
  static std::mutex mutex;
  static auto& kernels = *new std::map<std::string, LoadedKernel, std::less<>>;
  std::lock_guard lock(mutex);

  auto found = kernels.find(digest);
  if (found == kernels.end()) found = kernels.emplace(digest, LoadedKernel{}).first;
  LoadedKernel& loaded = found->second;
  if (!loaded.kernel) {
    loaded.cubin = cubin;
    Library library;
    CheckDriver(driver().cuLibraryLoadData(&library, loaded.cubin.data(), nullptr, nullptr, 0,
                                           nullptr, nullptr, 0),
                "load a kernel");
    CheckDriver(driver().cuLibraryGetKernel(&loaded.kernel, library, "sbgemm"), "find a kernel");
  }
  Function& ready = loaded.functions[context];
  if (!ready) {
    Function function;
    CheckDriver(driver().cuKernelGetFunction(&function, loaded.kernel), "load a kernel on the GPU");
    CheckDriver(driver().cuFuncSetAttribute(function, kMaxDynamicSharedBytes, shared_bytes),
                "reserve a kernel's shared memory");
    ready = function;
  }
  return ready;
}

// `fixed_extents` holds what the kernel was compiled for, or 0 where any extent will do. It also
// gives the extents of axes that no buffer has.
void CheckBuffers(const std::vector<ffi::AnyBuffer>& buffers, const Axes& axes,
                  ffi::Span<const int32_t> item_sizes, ffi::Span<const int64_t> fixed_extents) {
  Expect(item_sizes.size() == buffers.size(), "wrong number of buffers");
  for (size_t index = 0; index < buffers.size(); ++index) {
    size_t size = ffi::ByteWidth(buffers[index].element_type());
    Expect(size > 0 && size == static_cast<size_t>(item_sizes[index]), "wrong element type");
    Expect(reinterpret_cast<uintptr_t>(buffers[index].untyped_data()) % size == 0,
           "a buffer is not aligned to its elements");
  }
  for (size_t axis = 0; axis < axes.count(); ++axis) {
    Expect(fixed_extents[axis] == 0 || fixed_extents[axis] == axes.extent(axis),
           "the kernel was compiled for other sizes");
  }
}

// `block_extents` holds what one block covers of each axis, or 0 where it covers all.
unsigned CountBlocks(const Axes& axes, ffi::Span<const int64_t> block_extents) {
  Expect(block_extents.size() == axes.count(), "wrong number of block extents");
  int64_t blocks = 1;
  for (size_t axis = 0; axis < axes.count(); ++axis) {
    int64_t covered = block_extents[axis];
    if (covered > 0) blocks *= (axes.extent(axis) + covered - 1) / covered;
    Expect(blocks <= INT32_MAX, "more blocks than a grid holds");
  }
  return static_cast<unsigned>(blocks);
}

// As `SlicedArgumentsFor`. A kernel without slices takes only the first part of that.
std::vector<int64_t> PackArguments(const std::vector<ffi::AnyBuffer>& buffers, const Axes& axes) {
  std::vector<int64_t> words;
  words.reserve(axes.count() + buffers.size() * (3 + axes.count()));
  for (size_t axis = 0; axis < axes.count(); ++axis) words.push_back(axes.extent(axis));
  for (size_t buffer = 0; buffer < buffers.size(); ++buffer) {
    words.push_back(reinterpret_cast<int64_t>(buffers[buffer].untyped_data()));
    for (size_t axis = 0; axis < axes.count(); ++axis) words.push_back(axes.stride(buffer, axis));
  }
  for (size_t buffer = 0; buffer < buffers.size(); ++buffer) {
    words.push_back(axes.start(buffer));
    words.push_back(buffers[buffer].element_count());
  }
  return words;
}

template <class T>
T Attribute(const ffi::Dictionary& attributes, std::string_view name) {
  auto found = attributes.get<T>(name);
  Expect(found.has_value(), "an attribute is missing, or of the wrong type");
  return *found;
}

ffi::Span<const int64_t> OptionalNumbers(const ffi::Dictionary& attributes, std::string_view name) {
  using Numbers = ffi::Span<const int64_t>;
  return attributes.contains(name) ? Attribute<Numbers>(attributes, name) : Numbers();
}

ffi::Error Initialize(Stream stream, ffi::RemainingArgs, ffi::RemainingRets,
                      ffi::Dictionary attributes) {
  return ReportErrors([&] {
    auto digest = Attribute<std::string_view>(attributes, "digest");
    auto cubin = Attribute<std::string_view>(attributes, "cubin");
    auto shared_bytes = Attribute<int32_t>(attributes, "shared_bytes");
    Load(ScopedContext(stream).get(), digest, cubin, shared_bytes);
  });
}

ffi::Error Execute(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return ReportErrors([&] {
    auto digest = Attribute<std::string_view>(attributes, "digest");
    auto cubin = Attribute<std::string_view>(attributes, "cubin");
    auto threads = Attribute<int32_t>(attributes, "threads");
    auto shared_bytes = Attribute<int32_t>(attributes, "shared_bytes");
    auto axis_of_dimension = Attribute<ffi::Span<const int32_t>>(attributes, "axis_of_dimension");
    auto item_sizes = Attribute<ffi::Span<const int32_t>>(attributes, "item_sizes");
    auto fixed_extents = Attribute<ffi::Span<const int64_t>>(attributes, "fixed_extents");
    auto block_extents = Attribute<ffi::Span<const int64_t>>(attributes, "block_extents");
    auto slices = OptionalNumbers(attributes, "slices");

    auto buffers = AllBuffers(operands, results, OptionalNumbers(attributes, "overwritten"));
    Axes axes(buffers, axis_of_dimension, fixed_extents.size(), slices);
    for (size_t axis = 0; axis < axes.count(); ++axis) {
      if (fixed_extents[axis] > 0) axes.assume(axis, fixed_extents[axis]);
    }
    CheckBuffers(buffers, axes, item_sizes, fixed_extents);
    unsigned blocks = CountBlocks(axes, block_extents);
    if (blocks == 0) return;

    std::vector<int64_t> arguments = PackArguments(buffers, axes);
    void* parameters[] = {arguments.data()};
    ScopedContext context(stream);
    Function function = Load(context.get(), digest, cubin, shared_bytes);
    CheckDriver(driver().cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream,
                                        parameters, nullptr),
                "launch a kernel");
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(SbgemmKernelInitialize, Initialize,
                              ffi::Ffi::BindInitialize()
                                  .Ctx<ffi::PlatformStream<Stream>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SbgemmKernelExecute, Execute,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});

}  // namespace sbgemm
