/* The kernel for x86-64 processors with AVX2 and FMA. */

#include "system.h"

#ifdef __x86_64__

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define LANES 8
#ifndef EXPORTED
#define EXPORTED(name) avx2_##name
#endif
#include "kernel.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif
