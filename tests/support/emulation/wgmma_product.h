// What one wgmma computes, by the PTX manual's layouts for a swizzle of 128 bytes.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <vector>

#include "block.h"

namespace block {

// `line` is a row of A or a column of B.
inline unsigned AddressOf(Factor factor, unsigned line, unsigned k) {
  auto field = [&](int bit) { return (factor.descriptor >> bit & 0x3fff) * 16; };
  unsigned start = field(0), leading = field(16), stride = field(32);
  unsigned address =
      factor.transposed ? start + line / 64 * leading + line % 64 * 2 + k / 8 * stride + k % 8 * 128
                        : start + line / 8 * stride + line % 8 * 128 + k * 2;
  return address ^ (address >> 7 & 7) << 4;
}

// The sanitizers see only memcpy. A warp's lanes show them its lines, a chunk each at a time.
inline void ShowReads(Factor factor, unsigned first, unsigned lines, const char* shared,
                      unsigned lane) {
  for (unsigned chunk = lane; chunk < 2 * lines; chunk += 32) {
    unsigned line = factor.transposed ? chunk / 16 * 8 : chunk / 2;
    unsigned k = factor.transposed ? chunk % 16 : chunk % 2 * 8;
    char bytes[16];
    std::memcpy(bytes, shared + AddressOf(factor, first + line, k), sizeof bytes);
  }
}

inline std::vector<float> ThreadsProduct(const Wgmma& wgmma, const char* shared, unsigned thread) {
  unsigned lane = thread % 32, first_row = thread % 128 / 32 * 16;
  ShowReads(wgmma.a, first_row, 16, shared, lane);
  ShowReads(wgmma.b, 0, wgmma.columns, shared, lane);
  auto element = [&](Factor factor, unsigned line, unsigned k) -> float {
    uint16_t bits = *reinterpret_cast<const uint16_t*>(shared + AddressOf(factor, line, k));
    if (wgmma.is_bf16) return std::bit_cast<float>(uint32_t{bits} << 16);
    return std::bit_cast<_Float16>(bits);
  };
  std::vector<float> sums(wgmma.columns / 2);
  for (unsigned nth = 0; nth < sums.size(); ++nth) {
    unsigned row = first_row + lane / 4 + nth / 2 % 2 * 8;
    unsigned column = nth / 4 * 8 + lane % 4 * 2 + nth % 2;
    for (unsigned k = 0; k < 16; ++k) {
      sums[nth] += element(wgmma.a, row, k) * element(wgmma.b, column, k);
    }
  }
  return sums;
}

}  // namespace block
