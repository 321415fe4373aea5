// The elementwise engine: a loop over dense runs, for any strides.

#ifndef INFINI_OPS_CPU_ELEMENTWISE_H_
#define INFINI_OPS_CPU_ELEMENTWISE_H_

#include "rows.h"

namespace infini_ops {

// The output, then the inputs.
using Pointers = std::array<char*, kMaxOperands>;

struct Numbers {
  float constant = 0;  // Stands for a last input that is no tensor.
  float alpha = 1;
};

using DenseLoop = void (*)(const Pointers& data, int64_t count,
                           Numbers numbers);

class Elementwise {
 public:
  // With no `loop` it copies. Inputs broadcast to the output. `extra_cost` is
  // that of an element's arithmetic.
  Elementwise(DenseLoop loop, std::vector<View> views, int extra_cost = 0);

  // Converts between float types, and moves any other.
  static Elementwise Copy(const View& out, const View& source);

  void Run(const Pointers& data, Numbers numbers = {}) const;

  // For a caller that shares several engines' work among the threads at once.
  int64_t pieces() const { return inner_.size == 0 ? 0 : pieces_.count(); }
  int64_t cost() const { return cost_; }
  void RunPieces(const Pointers& data, int64_t begin, int64_t end,
                 Numbers numbers = {}) const;

 private:
  void RunPiece(Pointers data, int64_t count, Numbers numbers) const;

  DenseLoop loop_;
  int operands_;
  int bytes_[kMaxOperands] = {};
  Axis inner_;
  bool is_dense_ = true, copies_tiles_ = false;
  // The inner axis is cut into pieces, which are one of the axes of `pieces_`.
  int64_t piece_size_, pieces_across_, pieces_before_next_ = 1;
  Positions pieces_;
  int64_t cost_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_CPU_ELEMENTWISE_H_
