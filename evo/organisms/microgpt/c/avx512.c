/* The kernel for x86-64 processors with AVX-512. It gives the bits that avx2.c does. */

#include "system.h"

#ifdef __x86_64__

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512vl,fma,bmi"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512vl,fma,bmi")
#endif

#define LANES 16
#define EXPORTED(name) avx512_##name
#include "kernel.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif
