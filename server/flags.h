#pragma once

#include <optional>

#include "server/options.h"

namespace quern {

// Reads the command line and the QUERN_* variables. A result is the exit status of a program that should end now,
// its help or error having been printed.
std::optional<int> ParseFlags(int argc, char** argv, ServerOptions& options);

}  // namespace quern
