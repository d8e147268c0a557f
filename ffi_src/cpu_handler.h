// How Python gives the CPU's handler its kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace sbgemm {

// Adds the kernel of a call that this process did not lower, or throws.
using CpuLoader =
    std::function<void(std::string_view code, std::string_view processor, std::string_view digest)>;

void SetCpuLoader(CpuLoader loader);
void AddCpuKernel(const std::string& digest, uintptr_t address);

}  // namespace sbgemm
