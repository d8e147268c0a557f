// What one wgmma computes, by the PTX manual's layouts for a swizzle of 128 bytes and for none.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "block.h"

namespace block {

// `line` is a row of A or a column of B, and `k` counts bytes.
inline unsigned AddressOf(Factor factor, unsigned line, unsigned k) {
  auto field = [&](int bit) { return (factor.descriptor >> bit & 0x3fff) * 16; };
  unsigned start = field(0), leading = field(16), stride = field(32);
  if (factor.descriptor >> 62 == 0) {
    return start + line / 8 * stride + line % 8 * 16 + k / 16 * leading + k % 16;
  }
  unsigned address = factor.transposed ? start + line / 64 * leading + line % 64 * 2 +
                                             k / 16 * stride + k / 2 % 8 * 128
                                       : start + line / 8 * stride + line % 8 * 128 + k;
  return address ^ (address >> 7 & 7) << 4;
}

// The sanitizers see only memcpy. A warp's lanes show them its lines, a chunk each at a time.
inline void ShowReads(Factor factor, unsigned first, unsigned lines, const char* shared,
                      unsigned lane) {
  for (unsigned chunk = lane; chunk < 2 * lines; chunk += 32) {
    unsigned line = factor.transposed ? chunk / 16 * 8 : chunk / 2;
    unsigned k = factor.transposed ? chunk % 16 * 2 : chunk % 2 * 16;
    char bytes[16];
    std::memcpy(bytes, shared + AddressOf(factor, first + line, k), sizeof bytes);
  }
}

inline double NumberAt(const char* place, Type type) {
  if (type == I8) return *reinterpret_cast<const int8_t*>(place);
  if (type == U8) return *reinterpret_cast<const uint8_t*>(place);
  uint16_t bits = *reinterpret_cast<const uint16_t*>(place);
  if (type == BF16) return std::bit_cast<float>(uint32_t{bits} << 16);
  return std::bit_cast<_Float16>(bits);
}

inline std::vector<double> ThreadsProduct(const Wgmma& wgmma, const char* shared, unsigned thread) {
  unsigned lane = thread % 32, first_row = thread % 128 / 32 * 16, size = wgmma.type < I8 ? 2 : 1;
  if (wgmma.a.descriptor) ShowReads(wgmma.a, first_row, 16, shared, lane);
  ShowReads(wgmma.b, 0, wgmma.columns, shared, lane);
  std::vector<double> sums(wgmma.columns / 2);
  for (unsigned k = 0; k < 32; k += size) {
    double a[2];
    for (unsigned half = 0; half < 2; ++half) {
      const char* place = shared + AddressOf(wgmma.a, first_row + lane / 4 + 8 * half, k);
      if (!wgmma.a.descriptor) place = reinterpret_cast<const char*>(wgmma.rows[half]) + k;
      a[half] = NumberAt(place, wgmma.type);
    }
    for (unsigned pair = 0; pair < sums.size() / 2; ++pair) {
      unsigned column = pair / 2 * 8 + lane % 4 * 2 + pair % 2, nth = pair / 2 * 4 + pair % 2;
      double b = NumberAt(shared + AddressOf(wgmma.b, column, k), wgmma.type);
      sums[nth] += a[0] * b, sums[nth + 2] += a[1] * b;
    }
  }
  return sums;
}

// The tensor cores round towards zero, but overflow to Inf.
inline void AddToSums(const Wgmma& wgmma, const std::vector<double>& product) {
  for (size_t nth = 0; nth < product.size(); ++nth) {
    if (wgmma.type >= I8) {
      uint32_t& sum = static_cast<uint32_t*>(wgmma.sums)[nth];
      sum = (wgmma.adds ? sum : 0) + static_cast<int32_t>(product[nth]);
    } else {
      float& sum = static_cast<float*>(wgmma.sums)[nth];
      double exact = (wgmma.adds ? sum : 0) + product[nth];
      sum = exact;
      if (std::isfinite(sum) && std::abs(sum) > std::abs(exact)) sum = std::nextafter(sum, 0.f);
    }
  }
}

}  // namespace block
