// Says where threads are, by the lines of the kernel's source.
#include <dlfcn.h>

#include <cstdio>

#include "grid.h"

namespace emulator::ptx {
namespace {

std::string source_lines(const Origin& origin, const Kernel* kernel) {
  Dl_info library, found;
  dladdr(kernel, &library);
  std::string command = std::string("addr2line -i -e '") + library.dli_fname + "' </dev/null";
  char text[1000];
  for (const void* call : origin.calls) {
    if (!call || !dladdr(call, &found) || found.dli_fbase != library.dli_fbase) continue;
    std::snprintf(text, sizeof(text), " %llx", u64(call) - 1 - u64(library.dli_fbase));
    command += text;
  }
  std::string lines;
  FILE* output = popen(command.c_str(), "r");
  while (output && std::fgets(text, sizeof(text), output)) {
    const std::string path(text, strcspn(text, " \n"));
    if (path.find(".cu") == path.npos) continue;
    lines += (lines.empty() ? " at " : " < ") + path.substr(path.rfind('/') + 1);
  }
  if (output) pclose(output);
  return lines;
}

// A lane that holds up the others says more than those that wait for it.
const Thread& telling_lane(const Warp& warp) {
  const u32 absent = warp.live & ~warp.arrived;
  return warp.lanes[__builtin_ctz(absent ? absent : warp.live)];
}

}  // namespace

std::string describe(const Origin& origin, const Kernel* kernel) {
  return " (block " + std::to_string(origin.block) + ", thread " + std::to_string(origin.thread) +
         ")" + source_lines(origin, kernel);
}

std::string describe_waits(const Cluster& cluster, const Kernel* kernel) {
  std::string text;
  for (const Block& block : cluster.blocks) {
    std::map<std::string, std::string> warps_by_wait;
    for (const Warp& warp : block.warps) {
      if (!warp.live) continue;
      const Thread& lane = telling_lane(warp);
      const std::string wait = (lane.waits_for ? (*lane.waits_for)() : "spinning") +
                               source_lines(origin_of(lane, lane.frame), kernel);
      warps_by_wait[wait] += " " + std::to_string(&warp - block.warps.data());
    }
    for (const auto& [wait, warps] : warps_by_wait) {
      text += "\n  block " + std::to_string(block.threads[0].place.block.x) + ", warps" + warps +
              ": " + wait;
    }
  }
  return text;
}

}  // namespace emulator::ptx
