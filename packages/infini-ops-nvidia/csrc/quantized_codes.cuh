// Turns eight neighbouring codes of a quantised weight into 16-bit numbers,
// exactly. A code's bits are placed so that they make a tiny number, often a
// subnormal one, and one multiply-add for each pair brings that into range.

#ifndef INFINI_OPS_NVIDIA_QUANTIZED_CODES_CUH_
#define INFINI_OPS_NVIDIA_QUANTIZED_CODES_CUH_

#include "fp8.cuh"
#include "view.h"

namespace infini_ops {

enum class Codes { kE4m3, kInt8, kInt4, kE2m1 };

// `kGroupValue` terms are known to share a scale.
template <typename T, Codes kCodes, int kGroupValue>
class Codec {
  static constexpr bool kIsHalf = std::is_same_v<T, Half>;

 public:
  using Element = T;
  static constexpr int kGroup = kGroupValue;
  static constexpr bool kIsNibbles =
                            kCodes == Codes::kInt4 || kCodes == Codes::kE2m1,
                        kHasZeros =
                            kCodes == Codes::kInt4 || kCodes == Codes::kInt8;
  // A product of the tensor cores has 32 terms, so a finer scale has to go into
  // the weights. `T` holds any e2m1 times any e4m3.
  static constexpr bool kFoldsScales = kGroup < 32;
  static_assert(!kFoldsScales || kCodes == Codes::kE2m1);
  // What `Decode` makes of 1.
  static constexpr float kUnit = kHasZeros      ? (kIsHalf ? 0x1p-9f : 0x1p-6f)
                                 : kFoldsScales ? (kIsHalf ? 0x1p-7f : 0x1p-9f)
                                                : 1;

  __device__ static uint32_t LoadScale(const char* address, FloatType type) {
    if (kCodes == Codes::kE2m1) return uint8_t(*address);
    return type == FloatType::kFloat32
               ? *reinterpret_cast<const uint32_t*>(address)
               : *reinterpret_cast<const uint16_t*>(address);
  }

  __device__ static float ScaleOf(uint32_t bits, FloatType type) {
    if (kFoldsScales) return FromHalf(Widen<Half, false>(bits).x);
    if (kCodes == Codes::kE2m1)
      return __uint_as_float(max(bits << 23, 1u << 22));
    return type == FloatType::kFloat16
               ? FromHalf(bits)
               : __uint_as_float(type == FloatType::kFloat32 ? bits
                                                             : bits << 16);
  }

  static constexpr uint32_t kPlainZero = kCodes == Codes::kInt4 ? 8 : 0;

  // What `Decode` needs to know of a group.
  __device__ static uint32_t Term(float scale, uint32_t zero) {
    const float term = kHasZeros ? -kUnit * (kIsNibbles ? zero : zero ^ 0x80)
                                 : (kFoldsScales ? scale : 1) *
                                       (kUnit * (kIsHalf ? 0x1p14f : 0x1p126f));
    return RoundPair<T>(term, term);
  }

  // Nibbles take one word, and bytes two.
  __device__ static uint4 Decode(const uint32_t* words, uint32_t term) {
    if constexpr (kCodes == Codes::kE4m3) {
      const uint2 low = Widen<T, false>(words[0]),
                  high = Widen<T, false>(words[1]);
      return {low.x, low.y, high.x, high.y};
    } else {
      return {Pair(words, 0, term), Pair(words, 1, term), Pair(words, 2, term),
              Pair(words, 3, term)};
    }
  }

  // For int4, in fewer instructions, but each pair of nibbles is four apart.
  __device__ static uint4 DecodeInAnyOrder(uint32_t word, uint32_t term) {
    const auto pair = [&](uint32_t word, int shift) {
      return MultiplyAddPair(word & 0x000F000F << shift, PairOfPowers(-shift),
                             term);
    };
    return {pair(word, 0), pair(word, 4), pair(word >> 8, 0),
            pair(word >> 8, 4)};
  }

  // One pair: of int4, from that byte of a word, and else from two bytes.
  __device__ static uint32_t DecodeByte(uint32_t word, int byte,
                                        uint32_t term) {
    return MultiplyAddPair(
        __byte_perm(word, 0, 0x1111 * byte) & 0x00F0000F,
        (PairOfPowers(-4) & 0xFFFF0000) | (PairOfPowers(0) & 0xFFFF), term);
  }
  __device__ static uint32_t DecodeBytes(uint32_t bytes, uint32_t term) {
    return kCodes == Codes::kE4m3 ? Widen<T, false>(bytes).x
                                  : Pair(&bytes, 0, term);
  }

 private:
  // The largest power of two in `T`, times `2 ** exponent`.
  __device__ static constexpr uint32_t PairOfPowers(int exponent) {
    return 0x10001u * (kIsHalf ? (30 + exponent) << 10 : (254 + exponent) << 7);
  }

  __device__ static float FromHalf(uint32_t bits) {
    return __half2float(__half_raw{uint16_t(bits)});
  }

  __device__ static uint32_t Pair(const uint32_t* words, int index,
                                  uint32_t term) {
    uint32_t codes;
    if constexpr (kIsNibbles) {
      // An 8 picks a byte's sign, which is 0 here.
      asm("prmt.b32 %0, %1, %2, %3;"
          : "=r"(codes)
          : "r"(words[0] & 0x0F0F0F0F), "r"(words[0] >> 4 & 0x0F0F0F0F),
            "r"(0x8480 + 0x0101 * index));
    } else {
      codes = __byte_perm(words[index / 2] ^ 0x80808080, 0,
                          index % 2 ? 0x4342 : 0x4140);
    }
    if constexpr (kHasZeros)
      return MultiplyAddPair(codes, PairOfPowers(0), term);
    // The sign goes to the top, and the rest to the exponent's end.
    const uint32_t bits =
        kIsHalf ? (codes << 9 & 0x0E000E00) | (codes << 12 & 0x80008000)
                : codes * (1 << 6 | 1 << 12) & 0x81C081C0;
    return MultiplyAddPair(bits, term, 0x80008000);
  }

  __device__ static uint32_t MultiplyAddPair(uint32_t a, uint32_t b,
                                             uint32_t c) {
    if constexpr (kIsHalf) {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    } else {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    }
    return a;
  }
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_QUANTIZED_CODES_CUH_
