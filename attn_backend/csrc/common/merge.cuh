// Merges the pieces of a cut unit. Each piece leaves normalised rows and their LSEs in global
// memory, and whichever finishes last merges them all, in order. No block waits for another.
#pragma once
#include "common/row.cuh"
#include "ptx/sync.cuh"

struct Partials {
  const AttentionParams& p;
  Split split;

  
  DEVICE float* lse(int piece, int row) const { return p.partial_lse + index(piece, row); }
  DEVICE float* values(int piece, int row) const { return p.partial_rows + index(piece, row) * kHeadSize; }

  // One thread calls this, after a barrier with those that wrote. `part` tells apart the sets of
  // rows that a block merges independently. The counter ends at zero, ready for the next launch.
  DEVICE bool arrive_is_last(int part) const {
    const u32 last = split.pieces - 1;
    return ptx::increment_acquire_release(p.arrivals + split.first_seat * kArrivalsPerBlock + part, last) == last;
  }

  // `kThreads` threads share the row, and this is number `thread` of them. It has registers for
  // `kLoads` vectors.
  template <int kThreads, int kLoads>
  DEVICE void merge(const Row& row, int partial_row, int thread, float sink, float value_scale) const {
    constexpr int kRowChunks = kHeadSize / 4;
    constexpr int kChunks = least(ceil_div(kRowChunks, kThreads), 4);
    constexpr int kBatch = kLoads / kChunks;  // pieces whose loads are in flight together
    if (!row.exists) return;
    NO_UNROLL for (int chunk = thread; chunk < kRowChunks; chunk += kChunks * kThreads) {
      RowTotal total = {kNoLogit, 0};
      float4 sums[kChunks] = {};
      NO_UNROLL for (int first = 0; first < split.pieces; first += kBatch) {
        float lses[kBatch];
        float4 parts[kBatch][kChunks] = {};
        UNROLL for (int i = 0; i < kBatch; ++i) {
          lses[i] = -infinity();
          if (first + i < split.pieces) {
            lses[i] = ptx::load_from_l2(lse(first + i, partial_row));
            const auto* from = reinterpret_cast<const float4*>(values(first + i, partial_row)) + chunk;
            UNROLL for (int c = 0; c < kChunks; ++c) parts[i][c] = ptx::load_from_l2(from + c * kThreads);
          }
        }
        float top = total.reference;
        UNROLL for (float piece_lse : lses) top = fmaxf(top, piece_lse);
        const float kept = ptx::exp2(total.reference - top);
        total = {top, total.sum * kept};
        UNROLL for (float4& s : sums) s = {s.x * kept, s.y * kept, s.z * kept, s.w * kept};
        UNROLL for (int i = 0; i < kBatch; ++i) {
          const float weight = ptx::exp2(lses[i] - top);
          total.sum += weight;
          UNROLL for (int c = 0; c < kChunks; ++c) add_weighted(sums[c], weight, parts[i][c]);
        }
      }
      const Normaliser normaliser = row.normaliser(total, sink);
      UNROLL for (int c = 0; c < kChunks; ++c)
        row.store(row.output(p), chunk + c * kThreads, sums[c], normaliser.factor * value_scale);
      if (chunk == 0) row.store_lse(p, normaliser);
    }
  }

 private:
  // A block holds at most two cut pieces: one that continues a unit, and one that starts a unit.
  DEVICE int index(int piece, int row) const {
    return (2 * (split.first_seat + piece) + (piece == 0)) * kPartialRows + row;
  }
};
