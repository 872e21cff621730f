/* The kernel's code for 16 lanes, on a processor with AVX2: each instruction of AVX-512 is two of those. */

#include "system.h"

#pragma GCC target("avx2,fma")

#define HALF(x, index) ((union { Vector whole; __m256 halves[2]; }){x}).halves[index]
#define JOINED(low, high) ((union { __m256 halves[2]; Vector whole; }){{low, high}}).whole

#define _mm512_sqrt_ps(x) JOINED(_mm256_sqrt_ps(HALF(x, 0)), _mm256_sqrt_ps(HALF(x, 1)))
#define _mm512_max_ps(a, b) JOINED(_mm256_max_ps(HALF(a, 0), HALF(b, 0)), _mm256_max_ps(HALF(a, 1), HALF(b, 1)))
#define _mm512_broadcast_f32x4(x) JOINED(_mm256_set_m128(x, x), _mm256_set_m128(x, x))
#undef _mm512_cmp_ps_mask
#define SIGNS(a, b, how, index) _mm256_movemask_ps(_mm256_cmp_ps(HALF(a, index), HALF(b, index), how))
#define _mm512_cmp_ps_mask(a, b, how) (SIGNS(a, b, how, 0) | SIGNS(a, b, how, 1) << 8)
#define FUSED(a, b, c, index) _mm256_fmadd_ps(HALF(a, index), HALF(b, index), HALF(c, index))
#define _mm512_fmadd_ps(a, b, c) JOINED(FUSED(a, b, c, 0), FUSED(a, b, c, 1))

#define LANES 16
#define EXPORTED(name) avx512_##name
#include "kernel.h"

int most_lanes(void) { return LANES; }
