#include "cpu/simd/engine.h"

#include "cpu/isa.h"
#include "cpu/simd/amx.h"

namespace softfuse::cpu {

Engine engine_for(DType operands, bool wide, bool may_split) {
  const bool splits = may_split && operands == DType::kFloat32;
  if (wide || !(splits || operands == DType::kBFloat16)) return Engine::kFma;
  const Isa isa = current_isa();
  if (isa >= Isa::kAmx && request_amx()) return splits ? Engine::kSplit : Engine::kAmx;
  return isa >= Isa::kAvx512Bf16 && !splits ? Engine::kDot : Engine::kFma;
}

EngineScope::EngineScope(Engine engine) : has_tiles_(engine >= Engine::kAmx) {
#ifdef __x86_64__
  if (has_tiles_) amx::configure();
#endif
}

EngineScope::~EngineScope() {
#ifdef __x86_64__
  if (has_tiles_) amx::release();
#endif
}

}  // namespace softfuse::cpu
