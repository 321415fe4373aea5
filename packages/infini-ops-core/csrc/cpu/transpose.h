// Copies a matrix whose columns are dense to one whose rows are.

#ifndef INFINI_OPS_CPU_TRANSPOSE_H_
#define INFINI_OPS_CPU_TRANSPOSE_H_

#include <cstdint>

namespace infini_ops {

// Steps are in bytes: between the target's rows, and the source's columns.
void CopyTransposed(char* target, int64_t row_step, const char* source,
                    int64_t column_step, int64_t rows, int64_t columns,
                    int element_bytes);

}  // namespace infini_ops

#endif  // INFINI_OPS_CPU_TRANSPOSE_H_
