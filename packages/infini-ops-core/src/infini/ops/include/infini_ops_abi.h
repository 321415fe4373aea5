// The C interface between infini-ops and a backend's kernel library.
//
// A library exports `infini_ops_library` and needs neither Python nor torch.
// Structs that begin with `size` may gain fields at their end: touch a field
// only if `size` covers it. Enums may gain values. Any other change raises
// `INFINI_OPS_ABI_VERSION`.

#ifndef INFINI_OPS_ABI_H_
#define INFINI_OPS_ABI_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define INFINI_OPS_ABI_VERSION 1
#define INFINI_OPS_EXPORT __attribute__((visibility("default")))

// Bytes in `InfiniOpsCall.message`, the final NUL included.
#define INFINI_OPS_MESSAGE_BYTES 1024

// A pointer seen by `run` is as aligned as the one `prepare` saw, up to this.
#define INFINI_OPS_MAX_ALIGNMENT 16

// Every status but `INFINI_OPS_OK` comes with a message.
enum {
  INFINI_OPS_OK = 0,
  INFINI_OPS_DECLINED = 1,   // From `prepare`: another slot takes the call.
  INFINI_OPS_BAD_VALUE = 2,  // Raised as a `ValueError`.
  INFINI_OPS_FAILED = 3,     // Raised as a `RuntimeError`.
  INFINI_OPS_BAD_INDEX = 4,  // Raised as an `IndexError`.
};

// DLPack's type codes.
enum {
  INFINI_OPS_INT = 0,
  INFINI_OPS_UINT = 1,
  INFINI_OPS_FLOAT = 2,
  INFINI_OPS_BFLOAT = 4,
  INFINI_OPS_COMPLEX = 5,
  INFINI_OPS_BOOL = 6,
  INFINI_OPS_FLOAT8_E4M3FN = 10,
  INFINI_OPS_FLOAT8_E4M3FNUZ = 11,
  INFINI_OPS_FLOAT8_E5M2 = 12,
  INFINI_OPS_FLOAT8_E5M2FNUZ = 13,
  INFINI_OPS_FLOAT8_E8M0FNU = 14,
  // 4 bits and 2 lanes: shapes and strides count bytes, as torch's do. The
  // first value is in the low bits.
  INFINI_OPS_FLOAT4_E2M1FN = 17,
};

typedef struct InfiniOpsDtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} InfiniOpsDtype;

// Laid out as DLPack's `DLTensor`.
typedef struct InfiniOpsTensor {
  void* data;
  int32_t device_type;  // DLPack's code; 1 is the host.
  int32_t device_id;
  int32_t ndim;
  InfiniOpsDtype dtype;
  const int64_t* shape;
  const int64_t* strides;  // In elements; never negative.
  uint64_t byte_offset;    // Always 0.
} InfiniOpsTensor;

enum {
  INFINI_OPS_VALUE_NONE = 0,
  INFINI_OPS_VALUE_TENSOR = 1,
  INFINI_OPS_VALUE_TENSOR_LIST = 2,  // `count` tensors, starting at `tensor`.
  INFINI_OPS_VALUE_INTEGER = 3,      // Booleans are 0 or 1.
  INFINI_OPS_VALUE_REAL = 4,
  INFINI_OPS_VALUE_STRING = 5,
  INFINI_OPS_VALUE_PAIR = 6,          // Two integers, each clamped to 32 bits.
  INFINI_OPS_VALUE_INTEGER_LIST = 7,  // `count` of them, at `integers`.
};

typedef struct InfiniOpsValue {
  int32_t kind;
  int32_t count;
  union {
    const InfiniOpsTensor* tensor;
    int64_t integer;
    double real;
    const char* string;
    int32_t pair[2];
    const int64_t* integers;
  } as;
} InfiniOpsValue;

// A number such as `eps` comes as an integer if the caller wrote one.
static inline double infini_ops_number(const InfiniOpsValue* value) {
  return value->kind == INFINI_OPS_VALUE_REAL ? value->as.real
                                              : (double)value->as.integer;
}

enum {
  INFINI_OPS_ALLOW_TF32 = 1,
  INFINI_OPS_DETERMINISTIC = 2,
};

// Valid only until the function that received it returns.
typedef struct InfiniOpsCall {
  uint32_t size;
  uint32_t version;
  // The operator's parameters, in order. `infini_ops/operands.h` names them.
  const InfiniOpsValue* values;
  int32_t count;
  int32_t device_id;  // May differ from the thread's current device.
  uint32_t flags;
  void* stream;     // Set for `run` only.
  void* workspace;  // Set for `run` only, if the kernel asked for one.
  char* message;
} InfiniOpsCall;

// The caller zeroes this and sets `size` and `version`; `prepare` fills it.
//
// `run` gets calls with the kinds, shapes, strides, dtypes and attributes that
// `prepare` saw. Data pointers, the stream and per-call numbers such as `alpha`
// change. Several threads may be in `run` at once, and `release` may come while
// its launches are in flight, so `state` must own no device memory.
typedef struct InfiniOpsKernel {
  uint32_t size;
  uint32_t version;
  void* state;
  uint64_t workspace_bytes;
  int32_t (*run)(void* state, const InfiniOpsCall* call);
  void (*release)(void* state);  // May be null.
} InfiniOpsKernel;

// A kernel that Triton compiled. Valid only until `load_program` returns.
typedef struct InfiniOpsProgram {
  uint32_t size;
  uint32_t version;
  const void* binary;
  uint64_t binary_bytes;
  const char* name;
  const uint32_t* parameter_bytes;  // The size of each parameter, in order.
  int32_t parameter_count;
  int32_t threads;  // Per block.
  int32_t shared_bytes;
  int32_t device_id;
  char* message;
} InfiniOpsProgram;

// A slot that a library fills.
typedef struct InfiniOpsEntry {
  const char* operator_name;
  int32_t index;
  int32_t schema_version;  // Of the parameters that its kernel knows, from 1.
} InfiniOpsEntry;

typedef struct InfiniOpsLibrary {
  uint32_t size;
  uint32_t version;

  // The arguments have passed the operator's checks. Must not read or write
  // their data. `variant` is "" or a name that `list_variants` once gave.
  int32_t (*prepare)(const char* operator_name, int32_t index,
                     const char* variant, const InfiniOpsCall* call,
                     InfiniOpsKernel* kernel);

  // Writes to `call->message` the names, separated by spaces, of the variants
  // worth timing beside "". May be null.
  int32_t (*list_variants)(const char* operator_name, int32_t index,
                           const InfiniOpsCall* call);

  // Loads it for the life of the process. Declines unless the sizes of its
  // parameters are confirmed, and fails if the device cannot run it. This and
  // `launch_program` may both be null.
  int32_t (*load_program)(const InfiniOpsProgram* program, void** handle);

  // `grid` has three sizes, and `parameters` points to each parameter's value.
  int32_t (*launch_program)(void* handle, const uint32_t* grid,
                            void** parameters, const InfiniOpsCall* call);

  // Its entry at that position from 0, or null past the last. May be null.
  const InfiniOpsEntry* (*list_entries)(int32_t position);
} InfiniOpsLibrary;

INFINI_OPS_EXPORT const InfiniOpsLibrary* infini_ops_library(void);

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // INFINI_OPS_ABI_H_
