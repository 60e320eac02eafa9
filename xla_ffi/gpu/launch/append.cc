// Fills in the arguments of the kernels that append to a cache, and launches them.
#include <algorithm>

#include "cache_call.h"
#include "kernels/cache/params.h"
#include "passes.h"
#include "problem_builder.h"

namespace jax_gqa {
namespace {

enum AppendKernel { kInBlock, kLong, kClaimPages, kMarkSharedPages, kInCluster };

// The fewest threads that scan one page table. They read a line of 128 bytes.
constexpr u32 kLeastTeam = 32;

// As kCacheType has it.
int cache_type_number(ffi::DataType type) {
  return type == ffi::F8E4M3FN ? 1 : type == ffi::S8 ? 2 : 0;
}

u32 head_items(const Append& step, bool quantizes) {
  const u32 parts = divide_up(std::max(step.head_dim, step.value_dim), 16);
  u32 lanes = 1;
  while (lanes < parts && lanes < kMostHeadLanes) lanes *= 2;
  return quantizes ? lanes : parts;
}

// Chooses the smallest bundles that leave a sequence at most `room` items, or else the largest.
// Returns the count of items.
u32 choose_bundles(AppendParams& params, int most_heads, u32 room) {
  const Append& step = params.step;
  for (int heads = 1;; ++heads) {
    params.bundle_heads = heads;
    params.key_bundles = step.read_only ? 0 : divide_up(step.kv_heads, heads);
    params.value_bundles = step.stores_values ? params.key_bundles : 0;
    const i64 bundles = params.value_bundles + params.key_bundles + divide_up(step.heads, heads);
    // Kernels divide by this, so with nothing to do a token still has a bundle, of no heads.
    params.token_items = tile_count(std::max<i64>(bundles, 1), params.head_items);
    const u32 items = bundles > 0 ? tile_count(step.tokens, params.token_items) : 0;
    if (items <= room || heads == most_heads) return items;
  }
}

}  // namespace

Program CacheAppend::load(Stream stream, const CallFrame& frame) {
  std::vector<const char*> kernels = {"jax_gqa_append", "jax_gqa_append_long",
                                      "jax_gqa_claim_pages", "jax_gqa_mark_shared_pages"};
  if (frame.attribute<bool>("has_clusters")) kernels.push_back("jax_gqa_append_in_cluster");
  return {stream, frame, kernels};
}

void CacheAppend::launch(const Program& program, const CallFrame& frame) {
  const bool writes_pages = frame.has("page_table") && (frame.has("key") || frame.has("packed"));
  const bool scans = writes_pages && !frame.has("page_owners");
  require(!scans || !frame.has("new_cache_lengths"), "new_cache_lengths needs page_owners");
  const AppendCall call = parse_append(frame, /*advances_lengths=*/!scans);
  const Append& step = call.append;
  const bool quantizes = call.cache_type != call.type;
  require_element_size(frame, call.type);
  require(frame.attribute_or<int32_t>("cache_type", 0) == cache_type_number(call.cache_type),
          "the kernel was compiled for a cache of another type");
  require(step.batch > 0 && step.tokens > 0 && step.kv_heads > 0,
          "the GPU kernels take no empty arrays");
  require_whole_vectors(step.head_dim, step.value_dim);

  AppendParams params{};
  params.step = step;
  params.head_items = head_items(step, quantizes);
  // Clusters pay only while one block for each sequence would leave most of the chip idle. A small
  // share of a chip may have no room for one.
  const bool may_cluster = frame.attribute<bool>("has_clusters") &&
                           program.multiprocessors() >= 2 * kAppendCluster &&
                           step.batch <= 2 * program.multiprocessors() / kAppendCluster;
  const u32 room = kAppendThreads * (may_cluster ? kAppendCluster : 1);
  const u32 items =
      choose_bundles(params, most_bundle_heads(ffi::ByteWidth(call.type), quantizes), room);
  if (items > room) params.storing_blocks = divide_up(items, kHelperThreads);
  const bool in_cluster = items > kAppendThreads && items <= room;
  const int blocks = in_cluster ? kAppendCluster : 1;
  // The threads also share the check of the page tables.
  const i64 checking =
      std::max<i64>(step.index.table_width, scans ? i64(step.batch) * kLeastTeam : 0);
  const i64 busy = std::max(divide_up(items, blocks), checking);
  const u32 threads = std::clamp<i64>(divide_up(busy, 64) * 64, kHelperThreads, kAppendThreads);
  if (scans) {
    require(step.tokens <= step.index.page_size + 1, "a step of over two pages needs page_owners");
    params.team_threads = Divisor::of(std::max(threads / kLeastTeam / step.batch, 1u) * kLeastTeam);
    params.page_size = Divisor::of(step.index.page_size);
    params.scanning_teams = threads / params.team_threads.value;
  } else if (writes_pages) {
    params.step.page_owners = static_cast<int*>(
        checked_data(frame.result("page_owners"), "page_owners", ffi::S32, {step.index.pages}));
    params.claiming_blocks = std::min(divide_up(step.index.table_width, kHelperThreads),
                                      divide_up(8 * program.multiprocessors(), step.batch));
  }
  const u32 claiming_blocks = tile_count(step.batch, params.claiming_blocks);
  const u32 first_blocks = tile_count(step.batch, blocks);
  const u32 storing_blocks = tile_count(step.token_starts ? 1 : step.batch, params.storing_blocks);
  for (const auto& copy : call.copies) program.copy(copy.to, copy.from, copy.bytes);
  if (claiming_blocks > 0) {
    program.launch(kClaimPages, claiming_blocks, kHelperThreads, params);
    program.launch(kMarkSharedPages, claiming_blocks, kHelperThreads, params);
  }
  program.launch(in_cluster ? kInCluster : kInBlock, first_blocks, threads, params);
  if (storing_blocks > 0) program.launch(kLong, storing_blocks, kHelperThreads, params);
}

}  // namespace jax_gqa
