// Addressing: the rows of tensors with any strides, and dense copies of them.

#ifndef INFINI_OPS_CPU_ROWS_H_
#define INFINI_OPS_CPU_ROWS_H_

#include <memory>

#include "kernel.h"
#include "vector.h"

namespace infini_ops {

using Offsets = std::array<int64_t, kMaxOperands>;

// Numbers the positions along some axes, the first of which is the fastest.
class Positions {
 public:
  Positions() = default;
  explicit Positions(std::vector<Axis> axes) : axes_(std::move(axes)) {
    for (const Axis& axis : axes_) count_ *= axis.size;
  }

  int64_t count() const { return count_; }
  const Axis& fastest() const { return axes_.front(); }

  Offsets At(int64_t index) const {
    Offsets offsets{};
    for (auto axis = axes_.begin(); index != 0; ++axis) {
      const int64_t outer = index < axis->size ? 0 : index / axis->size;
      for (int i = 0; i < kMaxOperands; ++i)
        offsets[i] += (index - outer * axis->size) * axis->steps[i];
      index = outer;
    }
    return offsets;
  }

 private:
  std::vector<Axis> axes_;
  int64_t count_ = 1;
};

// All dimensions of `view` but the last `skipped`, in row-major order.
inline Positions InOrder(View view, int skipped) {
  for (int i = 0; i < skipped; ++i) view = view.Select(view.rank() - 1);
  std::vector<Axis> axes =
      Coalesce({View::Contiguous(view.dtype, view.shape), view});
  for (Axis& axis : axes) axis.steps = {axis.steps[1]};
  return Positions(std::move(axes));
}

// Steps are in bytes.
void CopyElements(char* target, int64_t target_step, const char* source,
                  int64_t source_step, int64_t count, int element_bytes);

// Uninitialised, and on the stack if it is small.
template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : heap_(count > kOnStack ? new T[count + kOnStack] : nullptr) {}

  T* data() {
    if (!heap_) return stack_;
    // No vector then straddles two cache lines.
    return heap_.get() +
           -reinterpret_cast<uintptr_t>(heap_.get()) % 64 / sizeof(T);
  }

 private:
  static constexpr int64_t kOnStack = 1024;

  alignas(64) T stack_[kOnStack];
  std::unique_ptr<T[]> heap_;
};

// The last dimension of a tensor.
struct Rows {
  Rows() = default;
  explicit Rows(const View& view)
      : starts(InOrder(view, 1)),
        width(view.shape.back()),
        step(width > 1 ? view.step(view.rank() - 1) : view.element_bytes()) {}

  Positions starts;
  int64_t width = 0, step = 0;
};

// One thread's access to the rows as dense arrays, through a copy if need be.
template <typename T>
class DenseRows {
 public:
  DenseRows(const Rows& rows, char* data)
      : rows_(rows), data_(data), copy_(is_dense() ? 0 : rows.width) {}

  char* Start(int64_t row) const { return data_ + rows_.starts.At(row)[0]; }

  const T* Read(int64_t row) {
    if (is_dense()) return reinterpret_cast<T*>(Start(row));
    CopyElements(reinterpret_cast<char*>(copy_.data()), sizeof(T), Start(row),
                 rows_.step, rows_.width, sizeof(T));
    return copy_.data();
  }

  // `write(T*)` must fill the row. It may be what `Read` just gave.
  template <typename Writer>
  [[gnu::always_inline]] void Write(int64_t row, Writer write) {
    write(is_dense() ? reinterpret_cast<T*>(Start(row)) : copy_.data());
    if (is_dense()) return;
    CopyElements(Start(row), rows_.step, reinterpret_cast<char*>(copy_.data()),
                 sizeof(T), rows_.width, sizeof(T));
  }

 private:
  bool is_dense() const { return rows_.step == sizeof(T); }

  const Rows& rows_;
  char* data_;
  Scratch<T> copy_;
};

// For `ReadNumber`.
inline void RequireReadableNumbers(const InfiniOpsValue& value) {
  if (!IsTensor(value)) return;
  const auto [code, bits, lanes] = View::Of(value).dtype;
  if (!(code == INFINI_OPS_INT && bits >= 32) && code != INFINI_OPS_FLOAT &&
      code != INFINI_OPS_BFLOAT)
    Decline("a setting has an unusual dtype");
}

// One element of a small tensor of settings. `offset` is in elements.
template <typename T>
T ReadNumber(const InfiniOpsValue& value, int64_t offset) {
  const auto [code, bits, lanes] = value.as.tensor->dtype;
  const char* address = DataOf(value) + offset * bits / 8;
  if (code == INFINI_OPS_INT)
    return bits == 64 ? Read<int64_t>(address) : Read<int32_t>(address);
  if (bits > 16)
    return bits == 64 ? Read<double>(address) : Read<float>(address);
  return (code == INFINI_OPS_FLOAT
              ? Load(reinterpret_cast<const Half*>(address), 1)
              : Load(reinterpret_cast<const Bfloat16*>(address), 1))[0];
}

// A tensor of int32 or int64, in row-major order.
class IndexTensor {
 public:
  IndexTensor() = default;
  explicit IndexTensor(const InfiniOpsValue& value) {
    if (!IsTensor(value)) return;
    places_ = InOrder(View::Of(value), 0);
    is_wide_ = value.as.tensor->dtype.bits == 64;
  }

  int64_t count() const { return places_.count(); }

  int64_t At(const InfiniOpsValue& value, int64_t index) const {
    const char* address = DataOf(value) + places_.At(index)[0];
    return is_wide_ ? Read<int64_t>(address) : Read<int32_t>(address);
  }

  void RequireUnder(const InfiniOpsValue& value, int64_t limit,
                    const char* name, bool skips_negative = false) const {
    for (int64_t i = 0; i < count(); ++i) {
      const int64_t index = At(value, i);
      if ((index < 0 && !skips_negative) || index >= limit) {
        throw Error(INFINI_OPS_BAD_INDEX, std::string("`") + name +
                                              "` must be from 0 to " +
                                              std::to_string(limit - 1));
      }
    }
  }

 private:
  Positions places_;
  bool is_wide_ = false;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_CPU_ROWS_H_
