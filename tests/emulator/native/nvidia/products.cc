// mma.sync and wgmma, with the layouts of the PTX manual. Each sums over 32 bytes of its operands'
// rows, and in bytes the layouts are the same for every type. With g = lane / 4 and t = lane % 4,
//
//   word r of A is in row g + 8 (r % 2), from byte 16 (r / 2) + 4 t
//   word r of B is in column g, from byte 16 r + 4 t
//   sum r is in row g + 8 (r / 2 % 2) and column 8 (r / 4) + 2 t + r % 2
//
// Each warp does its own 16 rows of a wgmma, at the wait that covers it. Its operands in shared
// memory must then be as they were at its start.
#include "grid.h"

namespace emulator::ptx {
namespace {

constexpr int kRows = 16, kDepthBytes = 32, kMostColumns = 256;

// The bytes of `count` rows of A or columns of B. Transposed, they are [16][count] of 16 bits.
struct Operand {
  Type type;
  int count;
  bool is_transposed;
  const u8* bytes;
};

template <Type kType>
void decode(const Operand& operand, float* matrix) {
  constexpr int kSize = size_of(kType), kDepth = kDepthBytes / kSize;
  const auto at = [&](int index) {
    std::conditional_t<kSize == 1, u8, std::conditional_t<kSize == 2, u16, u32>> bits;
    std::memcpy(&bits, operand.bytes + index * kSize, kSize);
    return decoded(kType, bits);
  };
  for (int i = 0; i < operand.count; ++i) {
    for (int k = 0; k < kDepth; ++k) {
      matrix[k * operand.count + i] =
          at(operand.is_transposed ? k * operand.count + i : i * kDepth + k);
    }
  }
}

// To [depth][count].
void decode(const Operand& operand, float* matrix) {
  constexpr decltype(&decode<Type::kU8>) kByType[] = {
      decode<Type::kU8>,  decode<Type::kS8>,   decode<Type::kE4m3>, decode<Type::kE5m2>,
      decode<Type::kF16>, decode<Type::kBf16>, decode<Type::kTf32>};
  kByType[int(operand.type)](operand, matrix);
}

// Calls take(lane, r, product) for each register of the sums.
template <class Take>
void multiply(const Operand& left, const Operand& right, Take take) {
  using Column = float __attribute__((vector_size(4 * kRows)));
  Column a[kDepthBytes];
  float b[kDepthBytes * kMostColumns];
  decode(left, reinterpret_cast<float*>(a));
  decode(right, b);
  const int depth = kDepthBytes / size_of(left.type);
  for (int first = 0; first < right.count; first += 8) {
    Column columns[8] = {};
    for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 8
      for (int j = 0; j < 8; ++j) columns[j] += a[k] * b[k * right.count + first + j];
    }
    for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 4
      for (int r = 0; r < 4; ++r) {
        take(lane, first / 2 + r, columns[lane % 4 * 2 + r % 2][lane / 4 + r / 2 * 8]);
      }
    }
  }
}

u32 added(Type type, u32 sum, float product) {
  return type <= Type::kS8 ? sum + s32(product) : as<u32>(as<float>(sum) + product);
}

void place_left(u8* rows, int lane, const u32 (&words)[4]) {
  for (int r = 0; r < 4; ++r) {
    std::memcpy(rows + (lane / 4 + r % 2 * 8) * kDepthBytes + r / 2 * 16 + lane % 4 * 4, words + r,
                4);
  }
}

void multiply_as_warp(Warp& warp, const Arguments& lanes) {
  require(warp.live == ~0u, "mma in a warp with lanes that have ended");
  const auto of = [&](int lane) { return static_cast<Mma*>(lanes[lane]); };
  u8 left[kRows * kDepthBytes], right[8 * kDepthBytes];
  for (int lane = 0; lane < kLanes; ++lane) {
    place_left(left, lane, of(lane)->left);
    for (int r = 0; r < 2; ++r) {
      std::memcpy(right + lane / 4 * kDepthBytes + 16 * r + lane % 4 * 4, of(lane)->right + r, 4);
    }
  }
  const Type type = of(0)->left_type;
  multiply(
      {type, kRows, false, left}, {of(0)->right_type, 8, false, right},
      [&](int lane, int r, float x) { of(lane)->sums[r] = added(type, of(lane)->sums[r], x); });
}

// The rows from `first` of the matrix that a descriptor describes, as an Operand's bytes.
Bytes read_shared(u64 descriptor, bool is_transposed, u32 first, u32 count, bool starts) {
  const auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32), mode = descriptor >> 62;
  require(!(descriptor >> 49 & 7), "a descriptor's base offset is not emulated");
  const u32 width = mode ? 256 >> mode : 16;  // of a row of the swizzle
  const u32 own_block = address_in_block(0, here->rank);
  Bytes bytes(count * kDepthBytes);
  u8* next = bytes.data();
  const auto take = [&](u32 offset) {
    const u8* unit = cluster_shared(own_block + swizzled(start + offset, width), 16, 16);
    if (starts) require_fenced(unit, 16);
    std::memcpy(next, unit, 16);
    next += 16;
  };
  if (is_transposed) {
    const u32 next_span = mode ? leading : stride, next_eight = mode ? stride : leading;
    for (u32 k = 0; k < 16; ++k) {
      for (u32 byte = 2 * first; byte < 2 * (first + count); byte += 16) {
        take(k / 8 * next_eight + k % 8 * width + byte / width * next_span + byte % width);
      }
    }
  } else {
    for (u32 row = first; row < first + count; ++row) {
      for (u32 unit : {0, 1})
        take(row / 8 * stride + row % 8 * width + unit * (mode ? 16 : leading));
    }
  }
  return bytes;
}

Bytes read_left(const Wgmma& product, bool starts = false) {
  const u32 first = here->thread.x / kLanes % 4 * kRows;
  return read_shared(product.left_descriptor, product.left_is_transposed, first, kRows, starts);
}

Bytes read_right(const Wgmma& product, bool starts = false) {
  return read_shared(product.right_descriptor, product.right_is_transposed, 0, product.columns,
                     starts);
}

void start_as_warp(Warp& warp, const Arguments& lanes) {
  require(warp.live == ~0u, "wgmma in a warp with lanes that have ended");
  require(warp.has_fenced, "a wgmma with no wgmma.fence since the last wait");
  const Wgmma product = *static_cast<Wgmma*>(lanes[0]);
  const int count = product.columns / 2;
  Bytes left =
      product.left_is_shared ? read_left(product, /*starts=*/true) : Bytes(kRows * kDepthBytes);
  std::vector<void*> sums;
  sums.reserve(kLanes * count);
  for (int lane = 0; lane < kLanes; ++lane) {
    const Wgmma& own = *static_cast<Wgmma*>(lanes[lane]);
    require(own.left_descriptor == product.left_descriptor &&
                own.right_descriptor == product.right_descriptor && own.adds == product.adds,
            "the lanes of a warp give a wgmma different descriptors");
    if (!product.left_is_shared) place_left(left.data(), lane, own.left);
    sums.insert(sums.end(), own.sums, own.sums + count);
  }
  warp.products.add([=, left = std::move(left), right = read_right(product, /*starts=*/true),
                     sums = std::move(sums)] {
    require((!product.left_is_shared || left == read_left(product)) && right == read_right(product),
            "an operand of a wgmma changed between its start and this wait");
    // Hopper keeps only 13 bits of the mantissa of a sum of float8 products.
    const Type type = product.left_type;
    const u32 kept = type == Type::kE4m3 || type == Type::kE5m2 ? ~0x3ffu : ~0u;
    multiply({type, kRows, product.left_is_transposed, left.data()},
             {product.right_type, product.columns, product.right_is_transposed, right.data()},
             [&](int lane, int r, float x) {
               u32& sum = *static_cast<u32*>(sums[lane * count + r]);
               sum = added(type, product.adds ? sum : 0, product.sign * x) & kept;
             });
  });
}

}  // namespace

void multiply(Mma& own) { together("mma", multiply_as_warp, &own); }

void fence_products() {
  together("wgmma.fence", [](Warp& warp, const Arguments&) { warp.has_fenced = true; });
}

void start_product(const Wgmma& own) { together("wgmma", start_as_warp, const_cast<Wgmma*>(&own)); }

void commit_products() {
  together("wgmma.commit_group", [](Warp& warp, const Arguments&) { warp.products.commit(); });
}

void wait_for_products(u32 pending) {
  const auto wait = [](Warp& warp, const Arguments& lanes) {
    warp.products.finish(*static_cast<u32*>(lanes[0]));
    if (warp.products.empty()) warp.has_fenced = false;
  };
  together("wgmma.wait_group", wait, &pending);
}

}  // namespace emulator::ptx
