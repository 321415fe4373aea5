// aclnn's tensors, read and written as doubles.

#ifndef ASCEND_STAND_IN_TENSOR_H_
#define ASCEND_STAND_IN_TENSOR_H_

#include <cmath>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "acl/acl.h"

using Sizes = std::vector<int64_t>;
using Values = std::vector<double>;

inline void Require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

inline int64_t Product(const Sizes& sizes) {
  int64_t product = 1;
  for (int64_t size : sizes) product *= size;
  return product;
}

// To nearest even, keeping that many of a float's 23 bits of fraction.
inline float Shortened(float value, int kept) {
  if (std::isnan(value)) return NAN;
  const int dropped = 23 - kept;
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  bits += (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
  bits = bits >> dropped << dropped;
  std::memcpy(&value, &bits, 4);
  return value;
}

struct Bfloat16 {
  explicit Bfloat16(float value) {
    uint32_t wide;
    value = Shortened(value, 7);
    std::memcpy(&wide, &value, 4);
    bits = wide >> 16;
  }
  operator double() const {
    const uint32_t wide = uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &wide, 4);
    return value;
  }
  uint16_t bits;
};

// Scaled by 2^-112, a half has the bits of a float, shifted.
struct Float16 {
  explicit Float16(float value) {
    const float size = std::abs(value);
    uint32_t wide = 0;
    if (size < 0x1p-14f) {
      wide = std::lrint(size * 0x1p24f);
    } else if (const float kept = Shortened(size, 10); kept < 0x1p16f) {
      std::memcpy(&wide, &kept, 4);
      wide = (wide >> 13) - (112 << 10);
    } else {
      wide = std::isnan(size) ? 0x7e00 : 0x7c00;
    }
    bits = wide | std::signbit(value) << 15;
  }
  operator double() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = fraction ? NAN : INFINITY;
    if (exponent == 0) size = fraction * 0x1p-24;
    if (exponent % 31) size = (1024 + fraction) * 0x1p-25 * (1 << exponent);
    return bits >> 15 ? -size : size;
  }
  uint16_t bits;
};

// Calls `action` with a null pointer to the type's element.
template <typename Action>
auto WithElement(aclDataType type, Action action) {
  if (type == ACL_FLOAT) return action(static_cast<float*>(nullptr));
  if (type == ACL_FLOAT16) return action(static_cast<Float16*>(nullptr));
  if (type == ACL_BF16) return action(static_cast<Bfloat16*>(nullptr));
  if (type == ACL_DOUBLE) return action(static_cast<double*>(nullptr));
  if (type == ACL_INT32) return action(static_cast<int32_t*>(nullptr));
  if (type == ACL_INT8) return action(static_cast<int8_t*>(nullptr));
  if (type == ACL_UINT8) return action(static_cast<uint8_t*>(nullptr));
  if (type == ACL_BOOL) return action(static_cast<bool*>(nullptr));
  Require(type == ACL_INT64, "the stand-in lacks the dtype");
  return action(static_cast<int64_t*>(nullptr));
}

inline double RoundedTo(aclDataType type, double value) {
  return WithElement(type, [&](auto* element) -> double {
    return std::remove_pointer_t<decltype(element)>(value);
  });
}

inline Sizes Broadcast(Sizes a, Sizes b) {
  if (a.size() < b.size()) a.swap(b);
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& size = a[a.size() - b.size() + i];
    Require(size == b[i] || size == 1 || b[i] == 1, "shapes do not broadcast");
    if (size == 1) size = b[i];
  }
  return a;
}

struct aclTensor {
  Sizes shape, strides;
  aclDataType type;
  aclFormat format;
  void* storage;
  int64_t offset, storage_size;

  bool is_float() const {
    return type == ACL_FLOAT || type == ACL_FLOAT16 || type == ACL_BF16;
  }

  bool is_dense() const {
    int64_t step = 1;
    for (int dim = shape.size(); dim--; step *= shape[dim]) {
      if (shape[dim] > 1 && strides[dim] != step) return false;
    }
    return true;
  }

  void Check() const {
    Require(shape.size() <= 8, "more than 8 dimensions");
    Require(format == ACL_FORMAT_ND || format == ACL_FORMAT_NCHW ||
                format == ACL_FORMAT_NCL || format == ACL_FORMAT_NCDHW,
            "a private format");
    int64_t last = offset;
    for (size_t i = 0; i < shape.size(); ++i)
      last += (shape[i] - 1) * strides[i];
    Require(!Product(shape) || last < storage_size,
            "a view leaves its storage");
  }

  // Of each element, once it is broadcast to `target`.
  Sizes Offsets(const Sizes& target) const {
    Sizes offsets{offset};
    const int added = target.size() - shape.size();
    for (int dim = 0; dim < static_cast<int>(target.size()); ++dim) {
      const bool repeats = dim < added || shape[dim - added] == 1;
      const int64_t step = repeats ? 0 : strides[dim - added];
      Sizes longer(offsets.size() * target[dim]);
      int64_t* next = longer.data();
      for (int64_t start : offsets) {
        for (int64_t i = 0; i < target[dim]; ++i) *next++ = start + i * step;
      }
      offsets.swap(longer);
    }
    return offsets;
  }

  Values Read(const Sizes& target) const {
    const Sizes offsets = Offsets(target);
    Values values(offsets.size());
    WithElement(type, [&](auto* data) {
      data = static_cast<decltype(data)>(storage);
      for (size_t i = 0; i < values.size(); ++i) values[i] = data[offsets[i]];
    });
    for (size_t i = 0; type == ACL_INT64 && i < values.size(); ++i) {
      Require(std::abs(values[i]) < 0x1p53, "an integer is past a double");
    }
    return values;
  }

  Values Read() const { return Read(shape); }

  void Write(const Values& values) const {
    const Sizes offsets = Offsets(shape);
    WithElement(type, [&](auto* data) {
      using Element = std::remove_pointer_t<decltype(data)>;
      data = static_cast<Element*>(storage);
      for (size_t i = 0; i < values.size(); ++i) {
        data[offsets[i]] = Element(values[i]);
      }
    });
  }
};

#endif  // ASCEND_STAND_IN_TENSOR_H_
