// A stand-in for the part of CNNL that the backend uses. The names and the
// order of arguments are those of Cambricon's own callers; the values are
// arbitrary, so nothing can come to rely on them.

#ifndef STAND_IN_CNNL_H_
#define STAND_IN_CNNL_H_

#include <cnrt.h>
#include <stddef.h>
#include <stdint.h>

#define CNNL_MAJOR 2

#ifdef __cplusplus
extern "C" {
#endif

#define CNNL_DIM_MAX 8

typedef enum { CNNL_STATUS_SUCCESS = 100, CNNL_STATUS_BAD_PARAM } cnnlStatus_t;
typedef enum { CNNL_LAYOUT_ARRAY = 110 } cnnlTensorLayout_t;
typedef enum {
  CNNL_DTYPE_BFLOAT16 = 120,
  CNNL_DTYPE_FLOAT,
  CNNL_DTYPE_HALF
} cnnlDataType_t;
typedef enum {
  CNNL_OP_TENSOR_MUL = 130,
  CNNL_OP_TENSOR_ADD
} cnnlOpTensorDesc_t;
typedef enum { CNNL_NOT_PROPAGATE_NAN = 140 } cnnlNanPropagation_t;
typedef enum { CNNL_POINTER_MODE_HOST = 150 } cnnlPointerMode_t;
typedef enum {
  CNNL_CAST_FLOAT_TO_HALF = 160,
  CNNL_CAST_FLOAT_TO_BFLOAT16,
  CNNL_CAST_HALF_TO_FLOAT,
  CNNL_CAST_BFLOAT16_TO_FLOAT,
} cnnlCastDataType_t;
typedef enum {
  CNNL_MATMUL_ALLOW_TF32 = 170,
  CNNL_MATMUL_USE_BETA,
  CNNL_MATMUL_DESC_COMPUTE_TYPE,
  CNNL_MATMUL_DESC_TRANSA,
  CNNL_MATMUL_DESC_TRANSB,
} cnnlMatMulDescAttribute_t;

typedef struct StandInHandle* cnnlHandle_t;
typedef struct StandInTensor* cnnlTensorDescriptor_t;
typedef struct StandInOperation* cnnlOpTensorDescriptor_t;
typedef struct StandInProduct* cnnlMatMulDescriptor_t;
typedef struct StandInAlgorithm* cnnlMatMulAlgo_t;
typedef struct StandInHeuristic* cnnlMatMulHeuristicResult_t;
typedef struct StandInPreference* cnnlMatMulPrefer_t;

void cnnlGetLibVersion(int* major, int* minor, int* patch);
const char* cnnlGetErrorString(cnnlStatus_t status);
cnnlStatus_t cnnlCreate(cnnlHandle_t* handle);
cnnlStatus_t cnnlSetQueue(cnnlHandle_t handle, cnrtQueue_t queue);

cnnlStatus_t cnnlCreateTensorDescriptor(cnnlTensorDescriptor_t*);
cnnlStatus_t cnnlDestroyTensorDescriptor(cnnlTensorDescriptor_t);
cnnlStatus_t cnnlCreateOpTensorDescriptor(cnnlOpTensorDescriptor_t*);
cnnlStatus_t cnnlDestroyOpTensorDescriptor(cnnlOpTensorDescriptor_t);
cnnlStatus_t cnnlCreateMatMulDescriptor(cnnlMatMulDescriptor_t*);
cnnlStatus_t cnnlDestroyMatMulDescriptor(cnnlMatMulDescriptor_t);
cnnlStatus_t cnnlCreateMatMulAlgo(cnnlMatMulAlgo_t*);
cnnlStatus_t cnnlDestroyMatMulAlgo(cnnlMatMulAlgo_t);
cnnlStatus_t cnnlCreateMatMulHeuristicResult(cnnlMatMulHeuristicResult_t*);
cnnlStatus_t cnnlDestroyMatMulHeuristicResult(cnnlMatMulHeuristicResult_t);

cnnlStatus_t cnnlSetTensorDescriptorEx_v2(cnnlTensorDescriptor_t tensor,
                                          cnnlTensorLayout_t layout,
                                          cnnlDataType_t dtype, int rank,
                                          const int64_t* shape,
                                          const int64_t* strides);

cnnlStatus_t cnnlGetCopyWorkspaceSize(cnnlHandle_t handle,
                                      cnnlTensorDescriptor_t x,
                                      cnnlTensorDescriptor_t y, size_t* bytes);
cnnlStatus_t cnnlCopy_v2(cnnlHandle_t handle, cnnlTensorDescriptor_t x,
                         const void* x_data, cnnlTensorDescriptor_t y,
                         void* y_data, void* workspace, size_t bytes);
cnnlStatus_t cnnlCastDataType(cnnlHandle_t handle, cnnlTensorDescriptor_t x,
                              const void* x_data, cnnlCastDataType_t kind,
                              cnnlTensorDescriptor_t y, void* y_data);
cnnlStatus_t cnnlGetConcatWorkspaceSize(cnnlHandle_t handle, int count,
                                        size_t* bytes);
cnnlStatus_t cnnlConcat(cnnlHandle_t handle, int count, int axis,
                        const cnnlTensorDescriptor_t* parts,
                        const void* const* part_data, void* workspace,
                        size_t bytes, cnnlTensorDescriptor_t y, void* y_data);

cnnlStatus_t cnnlTransform_v2(cnnlHandle_t handle, cnnlPointerMode_t mode,
                              const void* alpha, cnnlTensorDescriptor_t x,
                              const void* x_data, const void* beta,
                              cnnlTensorDescriptor_t y, void* y_data);
cnnlStatus_t cnnlSetOpTensorDescriptor(cnnlOpTensorDescriptor_t operation,
                                       cnnlOpTensorDesc_t kind,
                                       cnnlDataType_t compute_type,
                                       cnnlNanPropagation_t nan);
cnnlStatus_t cnnlGetOpTensorWorkspaceSize(cnnlHandle_t handle,
                                          cnnlTensorDescriptor_t a,
                                          cnnlTensorDescriptor_t b,
                                          cnnlTensorDescriptor_t c,
                                          size_t* bytes);
cnnlStatus_t cnnlOpTensor(cnnlHandle_t handle,
                          cnnlOpTensorDescriptor_t operation,
                          const void* alpha1, cnnlTensorDescriptor_t a,
                          const void* a_data, const void* alpha2,
                          cnnlTensorDescriptor_t b, const void* b_data,
                          void* workspace, size_t bytes, const void* beta,
                          cnnlTensorDescriptor_t c, void* c_data);

cnnlStatus_t cnnlSetMatMulDescAttr(cnnlMatMulDescriptor_t product,
                                   cnnlMatMulDescAttribute_t attribute,
                                   const void* value, size_t bytes);
cnnlStatus_t cnnlGetMatMulAlgoHeuristic(
    cnnlHandle_t handle, cnnlMatMulDescriptor_t product,
    cnnlTensorDescriptor_t a, cnnlTensorDescriptor_t b,
    cnnlTensorDescriptor_t c, cnnlTensorDescriptor_t d,
    cnnlMatMulPrefer_t preference, int wanted,
    cnnlMatMulHeuristicResult_t* results, int* count);
cnnlStatus_t cnnlGetMatMulHeuristicResult(cnnlMatMulHeuristicResult_t result,
                                          cnnlMatMulAlgo_t algorithm,
                                          size_t* bytes);
cnnlStatus_t cnnlMatMul_v2(cnnlHandle_t handle, cnnlMatMulDescriptor_t product,
                           cnnlMatMulAlgo_t algorithm, const void* alpha,
                           cnnlTensorDescriptor_t a, const void* a_data,
                           cnnlTensorDescriptor_t b, const void* b_data,
                           const void* beta, cnnlTensorDescriptor_t c,
                           void* c_data, void* workspace, size_t bytes,
                           cnnlTensorDescriptor_t d, void* d_data);
cnnlStatus_t cnnlGetBatchMatMulExAlgoHeuristic(
    cnnlHandle_t handle, cnnlMatMulDescriptor_t product,
    cnnlTensorDescriptor_t a, cnnlTensorDescriptor_t b,
    cnnlTensorDescriptor_t c, cnnlMatMulPrefer_t preference, int wanted,
    cnnlMatMulHeuristicResult_t* results, int* count);
cnnlStatus_t cnnlGetBatchMatMulExHeuristicResult(
    cnnlMatMulHeuristicResult_t result, cnnlMatMulAlgo_t algorithm,
    size_t* bytes);
cnnlStatus_t cnnlBatchMatMulEx(cnnlHandle_t handle,
                               cnnlMatMulDescriptor_t product,
                               cnnlMatMulAlgo_t algorithm, const void* alpha,
                               cnnlTensorDescriptor_t a, const void* a_data,
                               cnnlTensorDescriptor_t b, const void* b_data,
                               const void* beta, cnnlTensorDescriptor_t c,
                               void* c_data, void* workspace, size_t bytes);

#ifdef __cplusplus
}
#endif

#endif  // STAND_IN_CNNL_H_
