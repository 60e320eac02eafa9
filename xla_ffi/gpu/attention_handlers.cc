#include "handlers.h"

namespace jax_gqa {

std::vector<Handler> gpu_handlers() { return {}; }

}  // namespace jax_gqa
