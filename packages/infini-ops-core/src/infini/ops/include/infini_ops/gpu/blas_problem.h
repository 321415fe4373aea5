// What a vendor's `BlasProduct` is prepared for, and runs on.

#ifndef INFINI_OPS_PORTABLE_BLAS_PROBLEM_H_
#define INFINI_OPS_PORTABLE_BLAS_PROBLEM_H_

#include "view.h"

namespace infini_ops {

// A batch of matrices as BLAS can address it.
struct MatrixLayout {
  bool row_major;
  int64_t leading;
  int64_t batch_stride;
  int alignment;
};

// `d[m, n] = alpha * a[m, k] @ b[k, n] + beta * c`, or `+ bias[n]`. `d` is
// row-major, and `c` is laid out like it.
struct BlasProblem {
  int device_id;
  FloatType type;
  bool allow_tf32;
  bool has_bias;
  int64_t batch, m, n, k;
  MatrixLayout a, b, d;
  int c_alignment;
};

struct BlasOperands {
  const void* a;
  const void* b;
  const void* c;  // The bias, if the problem has one.
  void* d;
  float alpha;
  float beta;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_BLAS_PROBLEM_H_
