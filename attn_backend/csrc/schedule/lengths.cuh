// Where one request's queries and keys lie, from the length tensors of any layout.
#pragma once
#include "schedule/work.cuh"

template <class Params>
DEVICE int query_count(const Params& p, int request) {
  return p.cu_seqlens_q ? max(p.cu_seqlens_q[request + 1] - p.cu_seqlens_q[request], 0)
                        : p.padded_queries;
}

// Each length is cut to what its storage holds.
struct Lengths {
  int first_row, rows;  // along q's token axis
  int queries;          // the leading rows, which see keys
  int first_key, key_room;
  Span keys;  // those in use

  template <class Params>
  DEVICE Lengths(const Params& p, int request) {
    first_row = p.cu_seqlens_q ? p.cu_seqlens_q[request] : 0;
    rows = query_count(p, request);
    queries = p.seqused_q ? min(max(p.seqused_q[request], 0), rows) : rows;
    first_key = p.cu_seqlens_k ? p.cu_seqlens_k[request] : 0;
    key_room = p.cu_seqlens_k ? p.cu_seqlens_k[request + 1] - first_key : p.padded_keys;
    keys.begin = p.leftpad_k ? max(p.leftpad_k[request], 0) : 0;
    keys.end = p.seqused_k ? min(key_room, p.seqused_k[request]) : key_room;
  }

  // The key that lines up with the first query.
  DEVICE int diagonal() const { return keys.end - queries; }
};
