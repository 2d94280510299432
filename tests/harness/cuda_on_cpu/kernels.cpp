#include "plan.cu"

// The kernels' dynamic shared memory.
alignas(16) char emulation::shared_buffer[];
namespace sinbasis {
extern Complex shared_memory[] __attribute__((alias("_ZN9emulation13shared_bufferE")));
}
