// Stands in for a BLAS: a plain column-major product, with BLAS's own checks.

#pragma once

struct PlainMatrix {
  const void* data;
  bool is_plain;
  long long leading, batch_stride;

  template <typename T>
  __device__ T& At(long long batch, long long row, long long column) const {
    const long long offset =
        is_plain ? row + column * leading : column + row * leading;
    return static_cast<T*>(
        const_cast<void*>(data))[batch * batch_stride + offset];
  }
};

template <typename T>
__global__ void PlainProduct(PlainMatrix a, PlainMatrix b, PlainMatrix c, int m,
                             int n, int k, long long count, float alpha,
                             float beta) {
  const long long index = 256ll * blockIdx.x + threadIdx.x;
  if (index >= count) return;
  const long long row = index % m, column = index / m % n,
                  batch = index / m / n;
  float sum = 0;
  for (int i = 0; i < k; ++i)
    sum += float(a.At<T>(batch, row, i)) * float(b.At<T>(batch, i, column));
  T& result = c.At<T>(batch, row, column);
  result = T(alpha * sum + (beta == 0 ? 0 : beta * float(result)));
}

// Defines `<blas>Create`, `<blas>SetStream` and `<blas>GemmStridedBatchedEx`.
// `Sum` is the type of the argument that says what to sum in.
#define PLAIN_BLAS(blas, BLAS, runtime, Type, kFloat, kHalf, Bfloat, Sum,     \
                   kSum)                                                      \
  enum blas##Status_t{BLAS##_STATUS_SUCCESS, BLAS##_STATUS_INVALID_VALUE,     \
                      BLAS##_STATUS_EXECUTION_FAILED};                        \
  enum blas##Operation_t{BLAS##_OP_N, BLAS##_OP_T};                           \
  using blas##Handle_t = runtime##Stream_t*;                                  \
  inline blas##Status_t blas##Create(blas##Handle_t* handle) {                \
    *handle = new runtime##Stream_t{};                                        \
    return BLAS##_STATUS_SUCCESS;                                             \
  }                                                                           \
  inline blas##Status_t blas##SetStream(blas##Handle_t handle,                \
                                        runtime##Stream_t stream) {           \
    *handle = stream;                                                         \
    return BLAS##_STATUS_SUCCESS;                                             \
  }                                                                           \
  inline blas##Status_t blas##GemmStridedBatchedEx(                           \
      blas##Handle_t handle, blas##Operation_t op_a, blas##Operation_t op_b,  \
      int m, int n, int k, const void* alpha, const void* a, Type a_type,     \
      int lda, long long a_stride, const void* b, Type b_type, int ldb,       \
      long long b_stride, const void* beta, void* c, Type type, int ldc,      \
      long long c_stride, int batch, Sum sum, blas##GemmAlgo_t) {             \
    const bool plain_a = op_a == BLAS##_OP_N, plain_b = op_b == BLAS##_OP_N;  \
    if (lda < (plain_a ? m : k) || ldb < (plain_b ? k : n) || ldc < m ||      \
        a_type != type || b_type != type || sum != kSum)                      \
      return BLAS##_STATUS_INVALID_VALUE;                                     \
    const auto kernel = type == kFloat  ? PlainProduct<float>                 \
                        : type == kHalf ? PlainProduct<__half>                \
                                        : PlainProduct<Bfloat>;               \
    const long long count = 1ll * batch * m * n;                              \
    kernel<<<(count + 255) / 256, 256, 0, *handle>>>(                         \
        {a, plain_a, lda, a_stride}, {b, plain_b, ldb, b_stride},             \
        {c, true, ldc, c_stride}, m, n, k, count,                             \
        *static_cast<const float*>(alpha), *static_cast<const float*>(beta)); \
    return runtime##GetLastError() == runtime##Success                        \
               ? BLAS##_STATUS_SUCCESS                                        \
               : BLAS##_STATUS_EXECUTION_FAILED;                              \
  }
