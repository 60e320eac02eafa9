// Launches the kernels that find tiles. jax_gqa/_attention/backends/tiles.py is the other side.
//
// Both calls take `tiles`, uint8 [..., K, G, row tiles, column tiles], a mask_mod's aux arrays,
// which may be shared along those leading axes, and the attributes `queries` and `keys`.
#include <algorithm>

#include "kernels/attention/tiles/params.h"
#include "passes.h"
#include "problem_builder.h"

namespace jax_gqa::tiles {
namespace {

// The buffers and sizes that both calls have.
struct Call {
  explicit Call(const CallFrame& frame) : heads(shape_of(frame.operand("tiles"))) {
    require(heads.size() >= 4, "tiles must have head axes, rows and columns");
    heads.resize(heads.size() - 2);
    problem.queries = frame.attribute<int32_t>("queries");
    problem.keys = frame.attribute<int32_t>("keys");
    const Broadcast& states = mods.tiles =
        parse_broadcast(frame, heads, frame.operand("tiles"), "tiles");
    const auto aux = parse_aux(frame, heads, problem.queries, problem.keys, "mask_aux");
    if (aux) std::copy_n(aux->arrays, aux->count, mods.aux);
    const auto covers = [&](int tiles, int length) {
      return length > 0 && (tiles == divide_up(length, kMaskTile) || (tiles == 1 && !aux));
    };
    require(frame.operand("tiles").element_type() == ffi::U8 && states.slices() > 0 &&
                covers(states.rows, problem.queries) && covers(states.columns, problem.keys),
            "tiles must be uint8, with a state for each tile");
  }

  template <class Word>
  Word* result(const CallFrame& frame, const char* name, ffi::DataType type,
               std::initializer_list<int64_t> trailing) const {
    Shape wanted = heads;
    wanted.insert(wanted.end(), trailing);
    return static_cast<Word*>(checked_data(frame.result(name), name, type, wanted));
  }

  Shape heads;
  Problem problem{};
  ModArrays mods{};
};

}  // namespace

Program Settle::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_settle_tiles"}};
}

void Settle::launch(const Program& program, const CallFrame& frame) {
  const Call call(frame);
  const Broadcast& states = call.mods.tiles;
  const int lanes = frame.attribute<int32_t>("lanes");
  require(lanes == 32 || lanes == 64, "a wave has 32 or 64 lanes");
  SettleParams params{};
  params.problem = call.problem;
  params.mods = call.mods;
  params.settled = call.result<u8>(frame, "settled", ffi::U8, {states.rows, states.columns});
  params.count = states.slice_start(states.slices());
  // Undecided tiles lie together, so a few are dealt out by a prime. Many are read in whole lines.
  constexpr u64 kWaves = 8191;
  const bool are_few = params.count <= kWaves * lanes;
  params.waves = are_few ? std::min(params.count, kWaves) : divide_up(params.count, lanes);
  params.wave_stride = are_few ? 1 : lanes;
  params.lane_stride = are_few ? params.waves : 1;
  const u32 blocks = tile_count(1, divide_up(params.waves * lanes, kHelperThreads));
  program.launch(0, blocks, kHelperThreads, params);
}

Program Blocks::load(Stream stream, const CallFrame& frame) {
  return {stream, frame, {"jax_gqa_block_states", "jax_gqa_tile_order"}};
}

void Blocks::launch(const Program& program, const CallFrame& frame) {
  const Call call(frame);
  const Broadcast& states = call.mods.tiles;
  const auto size = [&](const char* name) { return frame.attribute<int32_t>(name); };
  const int row_tile = size("row_tile"), column_block = size("column_block");
  require(row_tile > 0 && column_block > 0 && size("slots") >= 0 && size("slots") <= kMostSlots,
          "tile sizes must be positive, and a state must hold each slot");
  const auto [rows, columns] = frame.attribute<bool>("keys_are_rows")
                                   ? std::pair(states.columns, states.rows)
                                   : std::pair(states.rows, states.columns);
  BlockParams params{};
  params.problem = call.problem;
  params.mods = call.mods;
  params.rows = divide_up(i64(rows) * kMaskTile, row_tile);
  params.blocks = divide_up(i64(columns) * kMaskTile, column_block);
  params.slots = size("slots");
  params.states = call.result<u8>(frame, "block_states", ffi::U8, {params.rows, params.blocks});
  params.lengths = call.result<int>(frame, "lengths", ffi::S32, {params.rows});
  if (params.slots > 0) {
    params.bits =
        call.result<u32>(frame, "edge_bits", ffi::U32, {params.rows, params.slots * 4 * row_tile});
  }
  if (frame.attribute<bool>("orders")) {
    params.order = call.result<int>(frame, "tile_order", ffi::S32, {params.rows});
  }
  const u32 all_rows = tile_count(states.slices(), params.rows);
  params.sharers =
      std::max<i64>(std::min<i64>(4 * program.multiprocessors() / all_rows, params.slots), 1);
  program.launch(0, all_rows * params.sharers, 2 * row_tile, params);
  if (params.order) {
    program.launch(1, states.slices() * divide_up(32 * params.rows, kHelperThreads), kHelperThreads,
                   params);
  }
}

}  // namespace jax_gqa::tiles
