/* The kernel for any processor: four lanes are one register of NEON or SSE. */

#include "system.h"

#define LANES 4
#define EXPORTED(name) portable_##name
#include "kernel.h"

/* Those of the widest kernel that this processor can run. */
int most_lanes(void) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return LANES;
    bool has_all = __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("bmi") && has_all ? 16 : 8;
#else
    return LANES;
#endif
}
