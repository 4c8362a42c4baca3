#include "server/options.h"

#include <sched.h>

namespace quern {

uint32_t UsableCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

}  // namespace quern
