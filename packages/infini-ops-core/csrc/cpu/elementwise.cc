#include "elementwise.h"

#include <algorithm>

#include "threads.h"
#include "transpose.h"

namespace infini_ops {
namespace {

constexpr int64_t kLongPiece = 8192;
constexpr int64_t kStagedPiece = 512;
// So few cache lines of a transposed input stay cached for the next rows.
constexpr int64_t kTransposedPiece = 32;

template <int kBytes>
void CopyEach(char* target, int64_t target_step, const char* source,
              int64_t source_step, int64_t count) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    std::memmove(target + i * target_step, source + i * source_step, kBytes);
  }
}

template <typename To, typename From>
void Convert(const Pointers& data, int64_t size, Numbers) {
  To* target = reinterpret_cast<To*>(data[0]);
  const From* source = reinterpret_cast<From*>(data[1]);
  ForEachVector(size, [=](int64_t i, int count) {
    Store(target + i, Load(source + i, count), count);
  });
}

}  // namespace

void CopyElements(char* target, int64_t target_step, const char* source,
                  int64_t source_step, int64_t count, int element_bytes) {
  if (count == 0) return;
  if (target_step == element_bytes && source_step == element_bytes) {
    std::memmove(target, source, count * element_bytes);
    return;
  }
  const auto copy = element_bytes == 1   ? CopyEach<1>
                    : element_bytes == 2 ? CopyEach<2>
                    : element_bytes == 4 ? CopyEach<4>
                    : element_bytes == 8 ? CopyEach<8>
                                         : CopyEach<16>;
  copy(target, target_step, source, source_step, count);
}

Elementwise::Elementwise(DenseLoop loop, std::vector<View> views,
                         int extra_cost)
    : loop_(loop), operands_(views.size()), cost_(extra_cost) {
  for (View& view : views) view = view.BroadcastTo(views[0].shape);
  std::vector<Axis> axes = Coalesce(views);
  inner_ = axes[0];
  axes.erase(axes.begin());
  auto transposed = axes.end();
  for (int i = 0; i < operands_; ++i) {
    cost_ += bytes_[i] = views[i].element_bytes();
    if (inner_.size == 1) inner_.steps[i] = bytes_[i];
    is_dense_ &= inner_.steps[i] == bytes_[i];
    if (inner_.steps[i] > 16 * bytes_[i] && transposed == axes.end()) {
      transposed = std::find_if(
          axes.begin(), axes.end(),
          [&](const Axis& axis) { return axis.steps[i] == bytes_[i]; });
    }
  }
  const bool is_transposed = transposed != axes.end();
  if (is_transposed) {
    std::iter_swap(axes.begin(), transposed);
    pieces_before_next_ = axes[0].size;
    copies_tiles_ =
        !loop && inner_.steps[0] == bytes_[0] && axes[0].steps[1] == bytes_[0];
  }
  piece_size_ = is_transposed ? kTransposedPiece
                : is_dense_   ? kLongPiece
                              : kStagedPiece;
  pieces_across_ = CeilDiv(inner_.size, piece_size_);
  Axis across{pieces_across_, inner_.steps};
  for (int64_t& step : across.steps) step *= piece_size_;
  if (pieces_across_ > 1) axes.insert(axes.begin() + is_transposed, across);
  pieces_ = Positions(std::move(axes));
  cost_ *= views[0].elements() * (is_dense_ || copies_tiles_ ? 1 : 4);
}

Elementwise Elementwise::Copy(const View& out, const View& source) {
  if (SameDtype(out, source)) return Elementwise(nullptr, {out, source});
  const DenseLoop loop = VisitFloat(out.float_type(), [&](auto to) {
    return VisitFloat(source.float_type(), [](auto from) -> DenseLoop {
      return Convert<decltype(to), decltype(from)>;
    });
  });
  return Elementwise(loop, {out, source}, 2);
}

void Elementwise::RunPiece(Pointers data, int64_t count,
                           Numbers numbers) const {
  if (loop_ == nullptr) {
    return CopyElements(data[0], inner_.steps[0], data[1], inner_.steps[1],
                        count, bytes_[0]);
  }
  if (is_dense_) return loop_(data, count, numbers);
  alignas(64) char staged[kMaxOperands][kStagedPiece * sizeof(float)];
  char* out = data[0];
  for (int i = 0; i < operands_; ++i) {
    if (inner_.steps[i] == bytes_[i]) continue;
    if (i > 0)
      CopyElements(staged[i], bytes_[i], data[i], inner_.steps[i], count,
                   bytes_[i]);
    data[i] = staged[i];
  }
  loop_(data, count, numbers);
  if (data[0] != out)
    CopyElements(out, inner_.steps[0], data[0], bytes_[0], count, bytes_[0]);
}

void Elementwise::Run(const Pointers& data, Numbers numbers) const {
  if (pieces() == 1) return RunPiece(data, inner_.size, numbers);
  ParallelFor(pieces(), cost_, [&](int64_t begin, int64_t end) {
    RunPieces(data, begin, end, numbers);
  });
}

void Elementwise::RunPieces(const Pointers& data, int64_t begin, int64_t end,
                            Numbers numbers) const {
  if (begin == end) return;
  if (pieces() == 1) return RunPiece(data, inner_.size, numbers);
  // Along the fastest axis, a step needs no division.
  const Axis& axis = pieces_.fastest();
  Offsets steps{};
  std::copy_n(axis.steps.begin(), operands_, steps.begin());
  const bool is_across = pieces_across_ > 1 && pieces_before_next_ == 1;
  for (int64_t piece = begin; piece < end;) {
    const Offsets offsets = pieces_.At(piece);
    Pointers moved{};
    for (int i = 0; i < operands_; ++i) moved[i] = data[i] + offsets[i];
    int64_t done = piece / pieces_before_next_ % pieces_across_ * piece_size_;
    const int64_t last = std::min(end, piece - piece % axis.size + axis.size);
    if (copies_tiles_) {
      CopyTransposed(moved[0], steps[0], moved[1], inner_.steps[1],
                     last - piece, std::min(piece_size_, inner_.size - done),
                     bytes_[0]);
      piece = last;
    }
    for (; piece < last; ++piece, done += is_across * piece_size_) {
      const int64_t count = std::min(piece_size_, inner_.size - done);
      if (!is_dense_) {
        RunPiece(moved, count, numbers);
      } else if (loop_) {
        loop_(moved, count, numbers);
      } else {
        std::memmove(moved[0], moved[1], count * bytes_[0]);
      }
      for (int i = 0; i < kMaxOperands; ++i) moved[i] += steps[i];
    }
  }
}

}  // namespace infini_ops
