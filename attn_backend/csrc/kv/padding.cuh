// A head smaller than its tile is padded with zeros as it is loaded. The padding is never stored.
#pragma once
#include "ptx/types.cuh"

// Whether a row of `size` has the place `first + offset`, where the offset is below `span`. The
// test compiles to nothing unless the row ends inside that span.
DEVICE bool row_has(int size, int first, int span, int offset) {
  return first + span <= size || (first < size && offset < size - first);
}
