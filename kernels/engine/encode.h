// Turns an operation and its callers' tokens into passes.
#pragma once

#include "kernels/engine/engine.h"
#include "kernels/engine/pipelines.h"
#include "kernels/engine/recorder.h"

namespace quern {

// A product that exceeds the recorder's scratch memory goes through it in several rounds of whole tokens.
absl::Status Encode(const Product& product, const DeviceFacts& facts, const Pipelines& pipelines, Recorder& recorder);

}  // namespace quern
