// The GPU passes. `load` finds a call's kernels. `launch` fills in their arguments from this
// device's buffers, and starts them.
#pragma once

#include "gpu/program.h"

#define JAX_GQA_DECLARE_PASS(Name)                                      \
  struct Name {                                                         \
    static Program load(Stream stream, const CallFrame& frame);         \
    static void launch(const Program& program, const CallFrame& frame); \
  }

namespace jax_gqa {

namespace sm90 {

JAX_GQA_DECLARE_PASS(Forward);
JAX_GQA_DECLARE_PASS(Backward);
JAX_GQA_DECLARE_PASS(ScoreGrad);
JAX_GQA_DECLARE_PASS(Tangent);
JAX_GQA_DECLARE_PASS(Float8Forward);
JAX_GQA_DECLARE_PASS(Latent);

}  // namespace sm90

namespace portable {

JAX_GQA_DECLARE_PASS(Forward);

struct Backward {
  struct Programs {
    Program of_queries, of_keys;
  };
  static Programs load(Stream stream, const CallFrame& frame);
  static void launch(const Programs& programs, const CallFrame& frame);
};

JAX_GQA_DECLARE_PASS(ScoreGrad);
JAX_GQA_DECLARE_PASS(AuxGrad);
JAX_GQA_DECLARE_PASS(Tangent);
JAX_GQA_DECLARE_PASS(Decode);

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

JAX_GQA_DECLARE_PASS(Forward);
JAX_GQA_DECLARE_PASS(Backward);
JAX_GQA_DECLARE_PASS(ScoreGrad);

}  // namespace short_keys

namespace tiles {

JAX_GQA_DECLARE_PASS(Settle);
JAX_GQA_DECLARE_PASS(Blocks);

}  // namespace tiles

JAX_GQA_DECLARE_PASS(CacheAppend);

namespace norm {

JAX_GQA_DECLARE_PASS(Forward);
JAX_GQA_DECLARE_PASS(Backward);

}  // namespace norm

}  // namespace jax_gqa
