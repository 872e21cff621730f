/* What native.py asks before it calls the rest. */

#include <stdbool.h>

#ifndef __x86_64__

bool can_run(void) { return false; }

#else

#include <immintrin.h>

bool can_run(void) { return __builtin_cpu_supports("avx512f"); }

/* As after torch.set_flush_denormal. MKL's zeros then have other signs. */
bool is_flushing(void) { return _mm_getcsr() & 0x8040; }

#endif
