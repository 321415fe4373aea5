// The vector layer: a few fp32 lanes, loaded from and stored to any float type.
// It is the compiler's own vector type, with intrinsics where x86 does better.

#ifndef INFINI_OPS_CPU_VECTOR_H_
#define INFINI_OPS_CPU_VECTOR_H_

#include <cstdint>
#include <cstring>

#include "view.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace infini_ops {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#define INFINI_OPS_X86(name) _mm512_##name
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#define INFINI_OPS_X86(name) _mm256_##name
#else
inline constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

using ShortBits = long long __attribute__((vector_size(2 * kLanes)));

enum class Half : uint16_t {};
enum class Bfloat16 : uint16_t {};
// These are only loaded.
enum class E4m3 : uint8_t {};
enum class E5m2 : uint8_t {};

// Calls `visit` with a value of the C++ type that `type` names.
template <typename Visitor>
auto VisitFloat(FloatType type, Visitor visit) {
  if (type == FloatType::kFloat16) return visit(Half{});
  if (type == FloatType::kBfloat16) return visit(Bfloat16{});
  return visit(float{});
}

// At any address: a tensor made from a buffer may be misaligned.
template <typename T>
T Read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

inline Floats Splat(float value) { return value - Floats{}; }

inline Floats MultiplyAdd(Floats a, Floats b, Floats c) {
#ifdef __AVX2__
  return INFINI_OPS_X86(fmadd_ps)(a, b, c);
#else
  return a * b + c;
#endif
}

// Both give `b` if either is NaN.
#ifdef __AVX2__
inline Floats Larger(Floats a, Floats b) {
  return INFINI_OPS_X86(max_ps)(a, b);
}
inline Floats Smaller(Floats a, Floats b) {
  return INFINI_OPS_X86(min_ps)(a, b);
}
#else
inline Floats Larger(Floats a, Floats b) { return a > b ? a : b; }
inline Floats Smaller(Floats a, Floats b) { return a < b ? a : b; }
#endif

inline float Sum(Floats x) {
  using Four = float __attribute__((vector_size(16)));
  Four sums = Read<Four>(&x);
#if defined(__AVX512F__)
  sums = (sums + _mm512_extractf32x4_ps(x, 1)) +
         (_mm512_extractf32x4_ps(x, 2) + _mm512_extractf32x4_ps(x, 3));
#elif defined(__AVX2__)
  sums += _mm256_extractf128_ps(x, 1);
#endif
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

inline bool Any(Integers mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

inline Words Extend(const void* shorts) {
#ifdef __AVX2__
  return Words(INFINI_OPS_X86(cvtepu16_epi32)(Read<ShortBits>(shorts)));
#else
  return __builtin_convertvector(Read<Shorts>(shorts), Words);
#endif
}

// Each word's upper half.
inline Shorts UpperHalves(Words words) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtepi32_epi16(__m512i(words >> 16)));
#elif defined(__AVX2__)
  const __m256i packed = _mm256_shuffle_epi8(
      __m256i(words), _mm256_set1_epi64x(0x0f0e0b0a07060302));
  return Shorts(
      _mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0b1000)));
#else
  return __builtin_convertvector(words >> 16, Shorts);
#endif
}

inline Floats Load(const float* source) { return Read<Floats>(source); }

inline Floats Load(const Bfloat16* source) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // One shuffle, which puts zeros where the pattern has 0x80.
  const Words pattern = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return Floats(_mm256_shuffle_epi8(
      _mm256_broadcastsi128_si256(Read<__m128i>(source)), __m256i(pattern)));
#else
  return Floats(Extend(source) << 16);
#endif
}

inline Floats Load(const Half* source) {
#ifdef __AVX2__
  return INFINI_OPS_X86(cvtph_ps)(Read<ShortBits>(source));
#else
  const Words bits = Extend(source), size = bits & 0x7fff;
  const Floats subnormal =
      __builtin_convertvector(Integers(size), Floats) * 0x1p-24f;
  const Words finite =
      size < 0x400 ? Words(subnormal) : (size << 13) + (112 << 23);
  return Floats((size < 0x7c00 ? finite : size << 13 | 0x7f800000) |
                (bits ^ size) << 16);
#endif
}

inline Shorts ExtendBytes(const void* bytes) {
#if defined(__AVX512F__)
  return Shorts(_mm256_cvtepu8_epi16(Read<__m128i>(bytes)));
#elif defined(__AVX2__)
  return Shorts(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(Read<int64_t>(bytes))));
#else
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(Read<Bytes>(bytes), Shorts);
#endif
}

inline Floats Load(const E5m2* source) {
  const Shorts halves = ExtendBytes(source) << 8;
  return Load(reinterpret_cast<const Half*>(&halves));
}

// As a half whose exponent is 8 too low. A carry out of all ones marks NaN.
inline Floats Load(const E4m3* source) {
  const Shorts bits = ExtendBytes(source) << 8, size = (bits & 0x7f00) >> 1;
  const Shorts halves = (bits & 0x8000) | size | ((size + 0x80) & 0x4000);
  return Load(reinterpret_cast<const Half*>(&halves)) * 256;
}

// Each rounds to nearest, and ties to even.
inline Floats Rounded(float, Floats x) { return x; }

inline Words RoundedInUpperHalves(Floats x) {
  const Words bits = Words(x);
  // All ones is a NaN too.
  return (bits + 0x7fff + (bits >> 16 & 1)) | Words(x != x);
}

inline Shorts Rounded(Bfloat16, Floats x) {
  return UpperHalves(RoundedInUpperHalves(x));
}

inline Shorts Rounded(Half, Floats x) {
#ifdef __AVX2__
  return Shorts(INFINI_OPS_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words bits = Words(x), size = bits & 0x7fffffff;
  // Beside 0.5, a float's last place is that of a subnormal half.
  const Words subnormal = Words(Floats(size) + 0.5f) - 0x3f000000;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words special = x == x ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words finite = size < 0x38800000 ? subnormal : normal;
  return UpperHalves((size < 0x47800000 ? finite : special) << 16 |
                     (bits ^ size));
#endif
}

// With a `count`, the other lanes are zeros.
template <typename T>
Floats Load(const T* source, int count) {
  if (count == kLanes) return Load(source);
  T lanes[kLanes] = {};
  std::memcpy(lanes, source, count * sizeof(T));
  return Load(lanes);
}

template <typename T>
void Store(T* target, Floats x, int count = kLanes) {
  const auto rounded = Rounded(T{}, x);
  std::memcpy(target, &rounded, count * sizeof(T));
}

// Two neighbouring bf16 in each lane. They convert with no move between lanes.
struct Pairs {
  Floats low, high;
};

// `count` is of pairs.
inline Pairs LoadPairs(const Bfloat16* source, int count) {
  Words bits{};
  std::memcpy(&bits, source, 2 * count * sizeof(Bfloat16));
  return {Floats(bits << 16), Floats(bits & 0xffff0000)};
}

inline void StorePairs(Bfloat16* target, Pairs x, int count) {
  const Words bits = RoundedInUpperHalves(x.low) >> 16 |
                     (RoundedInUpperHalves(x.high) & 0xffff0000);
  std::memcpy(target, &bits, 2 * count * sizeof(Bfloat16));
}

// `step(index, count)` for each vector. Only the last `count` is no constant.
template <typename Step>
[[gnu::always_inline]] inline void ForEachVector(int64_t size, Step step) {
  int64_t index = 0;
#pragma GCC unroll 2
  for (; index + kLanes <= size; index += kLanes) step(index, kLanes);
  if (index < size) step(index, static_cast<int>(size - index) & (kLanes - 1));
}

// `sums = step(index, count, sums)` for each vector; returns their total. Long
// rows are summed in blocks, so that the error does not grow with them.
template <typename Step>
[[gnu::always_inline]] inline float SumOverVectors(int64_t size, Step step) {
  constexpr int kChains = 4, kBlock = 64 * kChains * kLanes;
  double total = 0;
  for (int64_t index = 0; index < size;) {
    const int64_t end = size - index > kBlock ? index + kBlock : size;
    Floats sums[kChains] = {};
    for (; index + kChains * kLanes <= end; index += kChains * kLanes) {
#pragma GCC unroll 4
      for (int i = 0; i < kChains; ++i)
        sums[i] = step(index + i * kLanes, kLanes, sums[i]);
    }
    for (; index < end; index += kLanes) {
      sums[0] =
          step(index, end - index < kLanes ? end - index : kLanes, sums[0]);
    }
    total += Sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return static_cast<float>(total);
}

}  // namespace infini_ops

#endif  // INFINI_OPS_CPU_VECTOR_H_
