// A size that kernels divide by. It takes half the instructions of `Divisor`.

#ifndef INFINI_OPS_NVIDIA_SMALL_DIVISOR_H_
#define INFINI_OPS_NVIDIA_SMALL_DIVISOR_H_

#include <cstdint>

#include "walk.h"

namespace infini_ops {

// Exact for dividends below 2^31.
class SmallDivisor {
 public:
  SmallDivisor(int value = 1) : value_(value) {
    const Divisor wide = Divisor::Of(value);
    multiplier_ = (wide.multiplier >> 32) + 1, shift_ = wide.shift;
  }

#ifdef __CUDACC__
  __device__ int Divide(uint32_t dividend) const {
    return (uint32_t(uint64_t{dividend} * multiplier_ >> 32) + dividend) >>
           shift_;
  }
  __device__ int DivideUp(uint32_t dividend) const {
    return Divide(dividend + value_ - 1);
  }
  __device__ int Remainder(uint32_t dividend) const {
    return dividend - uint32_t(Divide(dividend)) * value_;
  }
  __host__ __device__
#endif
  operator int() const {
    return value_;
  }

 private:
  int value_;
  uint32_t multiplier_, shift_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_SMALL_DIVISOR_H_
