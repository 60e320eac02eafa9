#include "handlers.h"

namespace jax_gqa {

std::vector<Handler> cpu_handlers() { return {}; }

const char* cpu_instruction_set() { return "none"; }

}  // namespace jax_gqa
