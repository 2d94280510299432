#pragma once

#include <bit>
#include <cstdint>

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) {  // rounds to nearest, ties to even
    const auto float_bits = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fff : (float_bits + 0x7fff + (float_bits >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};
