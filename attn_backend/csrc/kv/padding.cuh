// A head smaller than its tile is padded with zeros as it is loaded. The padding is never stored.
#pragma once
#include "ptx/types.cuh"

// Whether `first + offset < size`, given that `offset < span`. Only `offset` varies at run time, so
// the test compiles to nothing unless the row ends inside the span.
DEVICE bool row_has(int size, int first, int span, int offset) {
  return first + span <= size || (first < size && offset < size - first);
}
