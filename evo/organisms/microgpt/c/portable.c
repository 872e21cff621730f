/* The kernel for any processor: four lanes are one register of NEON or SSE. */

#include "system.h"

#define LANES 4
#define EXPORTED(name) portable_##name
#include "kernel.h"

/* Whether this processor can run the functions of avx2.c. */
bool has_avx2(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return false;
#endif
}
