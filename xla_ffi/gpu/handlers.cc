// The GPU handlers. Binaries are loaded in XLA's initialize stage, so the execute stage only
// launches: it can be recorded in a command buffer, and never blocks beside a collective.
#include "handlers.h"

#include "launch/passes.h"

namespace jax_gqa {
namespace {

template <Vendor kVendor, class Pass, ffi::ExecutionStage kStage>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* call_frame) {
  const auto body = [](void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       ffi::Dictionary attributes) {
    return guarded([&] {
      const CallFrame frame(operands, results, attributes);
      const auto loaded = Pass::load(Stream{kVendor, stream}, frame);
      if (kStage == ffi::ExecutionStage::kExecute) Pass::launch(loaded, frame);
    });
  };
  static auto* handler = ffi::Ffi::Bind<kStage>()
                             .template Ctx<ffi::PlatformStream<void*>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs()
                             .To(body, {ffi::Traits::kCmdBufferCompatible})
                             .release();
  return handler->Call(call_frame);
}

template <Vendor kVendor, class Pass>
Handler handler(const char* name) {
  return {name, handle<kVendor, Pass, ffi::ExecutionStage::kInitialize>,
          handle<kVendor, Pass, ffi::ExecutionStage::kExecute>};
}

template <Vendor kVendor>
std::vector<Handler> handlers_of_both_vendors() {
  return {
      handler<kVendor, portable::Forward>("portable_forward"),
      handler<kVendor, portable::Backward>("portable_backward"),
      handler<kVendor, portable::ScoreGrad>("portable_score_grad"),
      handler<kVendor, portable::AuxGrad>("portable_aux_grad"),
      handler<kVendor, portable::Tangent>("portable_tangent"),
      handler<kVendor, portable::Decode>("attention_decode"),
      handler<kVendor, short_keys::Forward>("short_forward"),
      handler<kVendor, short_keys::Backward>("short_backward"),
      handler<kVendor, short_keys::ScoreGrad>("short_score_grad"),
      handler<kVendor, tiles::Settle>("settle_tiles"),
      handler<kVendor, CacheAppend>("cache_append"),
      handler<kVendor, norm::Forward>("norm_forward"),
      handler<kVendor, norm::Backward>("norm_backward"),
  };
}

}  // namespace

std::vector<Handler> gpu_handlers() {
  constexpr Vendor kVendor = Vendor::kNvidia;
  std::vector<Handler> handlers = handlers_of_both_vendors<kVendor>();
  handlers.push_back(handler<kVendor, sm90::Forward>("attention_forward"));
  handlers.push_back(handler<kVendor, sm90::Float8Forward>("float8_forward"));
  handlers.push_back(handler<kVendor, sm90::Backward>("attention_backward"));
  handlers.push_back(handler<kVendor, sm90::ScoreGrad>("attention_score_grad"));
  handlers.push_back(handler<kVendor, sm90::Tangent>("attention_tangent"));
  handlers.push_back(handler<kVendor, sm90::Latent>("attention_latent"));
  handlers.push_back(handler<kVendor, tiles::Blocks>("block_states"));
  handlers.push_back(handler<kVendor, tf32::Forward>("tf32_forward"));
  handlers.push_back(handler<kVendor, tf32::Backward>("tf32_backward"));
  return handlers;
}

std::vector<Handler> rocm_handlers() { return handlers_of_both_vendors<Vendor::kAmd>(); }

}  // namespace jax_gqa
