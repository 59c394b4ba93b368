// The matrix instructions. Fragments lie as the PTX ISA's "Matrix Fragments" sections say.
#include <cstring>

#include "formats.h"
#include "state.h"

namespace emu {
namespace {

using Rows8 [[gnu::vector_size(32), gnu::aligned(4)]] = float;

template <Format kFormat>
float element(u64 bits, int i) {
  if (kFormat == Format::kE4m3) return from_e4m3(bits >> 8 * i);
  return kFormat == Format::kF16 ? from_f16(bits >> 16 * i) : from_bf16(bits >> 16 * i);
}

// `kCount` elements, a multiple of eight.
template <Format kFormat, int kCount>
void decode(const void* from, float* to) {
  for (int i = 0; i < kCount; i += 8) {
    Halves8 halves;
    if (kFormat != Format::kE4m3) memcpy(&halves, static_cast<const u16*>(from) + i, 16);
    if (kFormat == Format::kF16) {
      *reinterpret_cast<Rows8*>(to + i) = __builtin_ia32_vcvtph2ps256(halves);
    } else {
      for (int j = 0; j < 8; ++j)
        to[i + j] = kFormat == Format::kBf16 ? from_bf16(halves[j])
                                             : from_e4m3(static_cast<const u8*>(from)[i + j]);
    }
  }
}

// d[column][row] += the sum over k of a[k][row] * b(k, column), for eight columns.
template <class B>
void accumulate(float (&d)[8][16], const float (*a)[16], int depth, B b) {
  for (int first = 0; first < 16; first += 8) {
    Rows8 sums[8];
    for (int n = 0; n < 8; ++n) sums[n] = *reinterpret_cast<Rows8*>(d[n] + first);
    for (int k = 0; k < depth; ++k) {
      const Rows8 rows = *reinterpret_cast<const Rows8*>(a[k] + first);
      for (int n = 0; n < 8; ++n) sums[n] += rows * b(k, n);
    }
    for (int n = 0; n < 8; ++n) *reinterpret_cast<Rows8*>(d[n] + first) = sums[n];
  }
}

// Of a 16 x 8 result, a lane holds two neighbouring columns in each of two rows.
float& result_of(float (&d)[8][16], int lane, int i) {
  return d[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8];
}

template <Format kFormat>
void place_a(float (*a)[16], int lane, const u64* registers, int count) {
  constexpr int kPacked = kFormat == Format::kE4m3 ? 4 : 2;
  for (int r = 0; r < count; ++r)
    for (int i = 0; i < kPacked; ++i)
      a[(r / 2 * 4 + lane % 4) * kPacked + i][lane / 4 + r % 2 * 8] =
          element<kFormat>(registers[r], i);
}

// A wgmma operand in shared memory.
struct Descriptor {
  u32 start, leading_bytes, stride_bytes, width;

  explicit Descriptor(u64 bits)
      : start((bits & 0x3fff) * 16),
        leading_bytes((bits >> 16 & 0x3fff) * 16),
        stride_bytes((bits >> 32 & 0x3fff) * 16),
        width(256 >> (bits >> 62)) {
    if (bits >> 62 == 0 || bits >> 49 & 7)
      fail("the emulator takes only swizzled descriptors with no base offset");
  }

  // `row` counts along the strided axis, and `byte` along the contiguous one.
  const char* chunk(u32 row, u32 byte) const {
    const u32 address = start + row / 8 * stride_bytes + row % 8 * width +
                        byte / width * leading_bytes + (byte & (width - 1));
    return shared_pointer(swizzled(address, width), 16, 16);
  }
};

template <Format kFormat>
constexpr int kChunkElements = kFormat == Format::kE4m3 ? 16 : 8;

template <Format kFormat>
void read_operands(WarpProduct& product) {
  constexpr int kChunk = kChunkElements<kFormat>, kDepth = 2 * kChunk;
  const GroupProduct& shape = product.shape;
  if (shape.a_transposed) {
    const Descriptor a(shape.a_descriptor);
    for (int k = 0; k < kDepth; ++k)
      for (int i = 0; i < 2; ++i)
        decode<kFormat, 8>(a.chunk(k, running->warp->index % 4 * 32 + 16 * i),
                           product.a[k] + 8 * i);
  } else if (!shape.a_in_registers) {
    const Descriptor a(shape.a_descriptor);
    for (int row = 0; row < 16; ++row) {
      float values[kDepth];
      for (int i = 0; i < 2; ++i)
        decode<kFormat, kChunk>(a.chunk(running->warp->index % 4 * 16 + row, 16 * i),
                                values + i * kChunk);
      for (int k = 0; k < kDepth; ++k) product.a[k][row] = values[k];
    }
  }
  const Descriptor b(shape.b_descriptor);
  const int rows = shape.b_transposed ? kDepth : shape.columns;
  const int length = shape.b_transposed ? shape.columns : kDepth;
  product.b.resize(rows * length);
  for (int row = 0; row < rows; ++row)
    for (int i = 0; i < length / kChunk; ++i)
      decode<kFormat, kChunk>(b.chunk(row, 16 * i), &product.b[row * length + i * kChunk]);
}

template <Format kFormat>
void issue(void* const* lanes, WarpProduct& product) {
  for (int lane = 0; lane < 32; ++lane) {
    const GroupProduct& own = *static_cast<GroupProduct*>(lanes[lane]);
    if (own.a_descriptor != product.shape.a_descriptor ||
        own.b_descriptor != product.shape.b_descriptor)
      fail("the lanes of a wgmma pass different descriptors");
    product.d[lane] = own.d;
    if (own.a_in_registers) place_a<kFormat>(product.a, lane, own.a, 4);
  }
  // The card may read shared memory at any time up to the wait, so either end is tried.
  if (random_below(2)) read_operands<kFormat>(product);
}

template <Format kFormat>
void finish(WarpProduct& product) {
  constexpr int kDepth = 2 * kChunkElements<kFormat>;
  const GroupProduct& shape = product.shape;
  if (product.b.empty()) read_operands<kFormat>(product);
  const float* const b = product.b.data();
  for (int first = 0; first < shape.columns; first += 8) {
    float d[8][16] = {};
    for (int lane = 0; shape.accumulates && lane < 32; ++lane)
      for (int i = 0; i < 4; ++i) result_of(d, lane, i) = product.d[lane][first / 2 + i];
    if (shape.b_transposed)
      accumulate(d, product.a, kDepth,
                 [&](int k, int n) { return b[k * shape.columns + first + n]; });
    else
      accumulate(d, product.a, kDepth, [&](int k, int n) { return b[(first + n) * kDepth + k]; });
    for (int lane = 0; lane < 32; ++lane) {
      float* const own = product.d[lane] + first / 2;
      for (int i = 0; i < 4; ++i) own[i] = result_of(d, lane, i);
    }
  }
}

constexpr void (*kIssue[])(void* const*, WarpProduct&) = {issue<Format::kF16>, issue<Format::kBf16>,
                                                          issue<Format::kE4m3>};
constexpr void (*kFinish[])(WarpProduct&) = {finish<Format::kF16>, finish<Format::kBf16>,
                                             finish<Format::kE4m3>};

}  // namespace

template <int kDepth, Format kFormat>
void multiply_m16n8(void* const* lanes) {
  float a[kDepth][16], b[kDepth][8], d[8][16];
  for (int lane = 0; lane < 32; ++lane) {
    const Fragments& own = *static_cast<Fragments*>(lanes[lane]);
    constexpr int kPacked = kChunkElements<kFormat> / 4;
    place_a<kFormat>(a, lane, own.a, kDepth / 2 / kPacked);
    for (int i = 0; i < kDepth / 4; ++i)
      b[(i / kPacked * 4 + lane % 4) * kPacked + i % kPacked][lane / 4] =
          element<kFormat>(own.b[i / kPacked], i % kPacked);
    for (int i = 0; i < 4; ++i) result_of(d, lane, i) = as_float(own.c[i]);
  }
  accumulate(d, a, kDepth, [&](int k, int n) { return b[k][n]; });
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 4; ++i)
      static_cast<Fragments*>(lanes[lane])->d[i] = as_bits(result_of(d, lane, i));
}

template void multiply_m16n8<8, Format::kF16>(void* const*);
template void multiply_m16n8<8, Format::kBf16>(void* const*);
template void multiply_m16n8<16, Format::kF16>(void* const*);
template void multiply_m16n8<16, Format::kBf16>(void* const*);
template void multiply_m16n8<32, Format::kE4m3>(void* const*);

// Four products, each in lanes 4p to 4p + 3 and the four that lie 16 above them.
template <bool kRowMajorA, bool kRowMajorB>
void multiply_m8n8k4(void* const* lanes) {
  for (int product = 0; product < 4; ++product) {
    auto fragments = [&](int low, int high) -> Fragments& {
      return *static_cast<Fragments*>(lanes[4 * product + low + 4 * high]);
    };
    float a[8][4];
    Rows8 b[4], d[8] = {};
    for (int high : {0, 4}) {
      for (int low = 0; low < 4; ++low) {
        const Fragments& own = fragments(low, high);
        const u32 words[] = {u32(own.a[0]), u32(own.a[1]), u32(own.b[0]), u32(own.b[1])};
        float values[8];
        decode<Format::kF16, 8>(words, values);
        for (int i = 0; i < 4; ++i) {
          (kRowMajorA ? a[high + low][i] : a[high + i][low]) = values[i];
          (kRowMajorB ? b[low][high + i] : b[i][high + low]) = values[4 + i];
        }
      }
    }
    for (int row = 0; row < 8; ++row)
      for (int k = 0; k < 4; ++k) d[row] += a[row][k] * b[k];
    for (int high : {0, 4}) {
      for (int low = 0; low < 4; ++low) {
        const Fragments& own = fragments(low, high);
        for (int i = 0; i < 8; ++i)
          own.d[i] = as_bits(as_float(own.c[i]) +
                             d[high + (low & 1) + (i & 2)][(i & 4) + (low & 2) + (i & 1)]);
      }
    }
  }
}

template void multiply_m8n8k4<false, false>(void* const*);
template void multiply_m8n8k4<false, true>(void* const*);
template void multiply_m8n8k4<true, false>(void* const*);
template void multiply_m8n8k4<true, true>(void* const*);

void issue_product(void* const* lanes) {
  WarpProduct& product = running->warp->products.add({*static_cast<GroupProduct*>(lanes[0])});
  kIssue[int(product.shape.format)](lanes, product);
}

void commit_products(void* const*) { running->warp->products.commit(); }

void wait_for_products(void* const* lanes) {
  running->warp->products.wait(*static_cast<int*>(lanes[0]), [](WarpProduct& product) {
    kFinish[int(product.shape.format)](product);
  });
}

}  // namespace emu
