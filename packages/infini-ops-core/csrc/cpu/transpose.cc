#include "transpose.h"

#include <algorithm>
#include <utility>

#include "rows.h"

namespace infini_ops {
namespace {

// Every instruction set interleaves vectors of this size in one step.
constexpr int kLineBytes = 16;

template <int kFirst, typename Line, size_t... kLane>
Line Interleave(Line a, Line b, std::index_sequence<kLane...>) {
  return Line{(kLane % 2 ? b[kFirst + kLane / 2] : a[kFirst + kLane / 2])...};
}

// Each round moves one bit of the line's number into the lane's.
template <typename T>
void CopyTile(char* target, int64_t row_step, const char* source,
              int64_t column_step) {
  using Line [[gnu::vector_size(kLineBytes)]] = T;
  constexpr int kSide = kLineBytes / sizeof(T), kHalf = kSide / 2;
  constexpr std::make_index_sequence<kSide> lanes;
  Line lines[kSide], mixed[kSide];
  for (int i = 0; i < kSide; ++i)
    lines[i] = Read<Line>(source + i * column_step);
  for (int round = 1; round < kSide; round *= 2) {
    for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = Interleave<0>(lines[i], lines[kHalf + i], lanes);
      mixed[2 * i + 1] = Interleave<kHalf>(lines[i], lines[kHalf + i], lanes);
    }
    for (int i = 0; i < kSide; ++i) lines[i] = mixed[i];
  }
  for (int i = 0; i < kSide; ++i)
    std::memcpy(target + i * row_step, &lines[i], kLineBytes);
}

}  // namespace

void CopyTransposed(char* target, int64_t row_step, const char* source,
                    int64_t column_step, int64_t rows, int64_t columns,
                    int element_bytes) {
  const int side = kLineBytes / element_bytes;
  if (side < 2 || rows < side || columns < side) {
    for (int64_t row = 0; row < rows; ++row) {
      CopyElements(target + row * row_step, element_bytes,
                   source + row * element_bytes, column_step, columns,
                   element_bytes);
    }
    return;
  }
  // The last tiles overlap their neighbours, in place of a remainder.
  const auto copy = [=](auto element) {
    constexpr int kBytes = sizeof(element), kSide = kLineBytes / kBytes;
    for (int64_t i = 0; i < rows; i += kSide) {
      const int64_t row = std::min(i, rows - kSide);
      for (int64_t j = 0; j < columns; j += kSide) {
        const int64_t column = std::min(j, columns - kSide);
        CopyTile<decltype(element)>(
            target + row * row_step + column * kBytes, row_step,
            source + column * column_step + row * kBytes, column_step);
      }
    }
  };
  if (element_bytes == 1) return copy(uint8_t{});
  if (element_bytes == 2) return copy(uint16_t{});
  if (element_bytes == 4) return copy(uint32_t{});
  copy(uint64_t{});
}

}  // namespace infini_ops
