// The GPU passes. `load` finds a call's kernels. `launch` fills in their arguments from this
// device's buffers, and starts them.
#pragma once

#include "gpu/program.h"

namespace jax_gqa {

namespace sm90 {

struct Forward {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

struct Backward {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

struct ScoreGrad {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

struct Tangent {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

struct Float8Forward {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

struct Latent {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

}  // namespace sm90

namespace portable {

struct Forward {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

struct Backward {
  struct Programs {
    Program of_queries, of_keys;
  };
  static Programs load(Stream stream, const CallFrame& frame);
  static void launch(const Programs& programs, const CallFrame& frame);
};

struct ScoreGrad {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

struct AuxGrad {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

struct Tangent {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

struct Decode {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

}  // namespace portable

// These take the portable kernels' arguments.
namespace tf32 {

struct Forward : portable::Forward {
  static Program load(Stream stream, const CallFrame& frame);
};

struct Backward : portable::Backward {
  static Programs load(Stream stream, const CallFrame& frame);
};

}  // namespace tf32

namespace short_keys {

struct Forward {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

struct Backward {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

struct ScoreGrad {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

}  // namespace short_keys

namespace tiles {

struct Settle {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

struct Blocks {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

}  // namespace tiles

struct CacheAppend {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

namespace norm {

struct Forward {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

struct Backward {
  static Program load(Stream stream, const CallFrame& frame);
  static void launch(const Program& program, const CallFrame& frame);
};

}  // namespace norm

}  // namespace jax_gqa
