/* Batches of small matrix products with AVX-512, for products.py. Every sum runs in the order of its terms. */

#include <stdbool.h>
#include <stddef.h>

#ifndef __x86_64__

bool can_run(void) { return false; }

#else

#include <immintrin.h>

bool can_run(void) { return __builtin_cpu_supports("avx512f"); }
bool is_amd(void) { return __builtin_cpu_is("amd"); }

/* As after torch.set_flush_denormal. MKL's zeros then have other signs. */
bool is_flushing(void) { return _mm_getcsr() & 0x8040; }

#define WIDE __attribute__((target("avx512f")))
#define INLINE static inline __attribute__((always_inline)) WIDE

/* products.py keeps to ROWS and MOST_TERMS, and has the same structures. */
enum { LANES = 16, PANEL = 2 * LANES, ROWS = 8, MOST_TERMS = 256 };

typedef struct {
    ptrdiff_t next, down, across; /* In floats. */
} Steps;

typedef struct {
    ptrdiff_t count, rows, terms, columns;
    Steps left, right;
    bool is_fused; /* Whether a term is rounded only as it is added. */
} Form;

/* Some columns of one product. */
typedef struct {
    const float *left, *panel, *start;
    float *out;
    int columns;
} Part;

INLINE __mmask16 first(int lanes) { return lanes >= LANES ? 0xffff : (1 << lanes) - 1; }

/* So that the compiler cannot fuse it with an addition. */
INLINE __m512 rounded(__m512 product) {
    __asm__("" : "+v"(product));
    return product;
}

/* A square's rows become its columns, as each of four rounds deals the numbers of its two halves in turn. */
INLINE void turn(__m512 *square) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(LANES / 2));
    for (int round = 0; round < 4; round++) {
        __m512 dealt[LANES];
        for (int i = 0; i < LANES / 2; i++) {
            dealt[2 * i] = _mm512_permutex2var_ps(square[i], low, square[i + LANES / 2]);
            dealt[2 * i + 1] = _mm512_permutex2var_ps(square[i], high, square[i + LANES / 2]);
        }
        for (int i = 0; i < LANES; i++) square[i] = dealt[i];
    }
}

/* Up to LANES columns of a matrix, one of whose steps is 1, times a factor into a panel [terms, PANEL]. */
INLINE void pack(const float *from, Steps steps, int terms, int columns, float factor, float *panel) {
    if (steps.across == 1) {
        for (int k = 0; k < terms; k++, from += steps.down)
            _mm512_store_ps(panel + k * PANEL, factor * _mm512_maskz_loadu_ps(first(columns), from));
        return;
    }
    for (int k = 0; k < terms; k += LANES) {
        __m512 square[LANES];
        for (int j = 0; j < LANES; j++)
            square[j] = j < columns ? _mm512_maskz_loadu_ps(first(terms - k), from + j * steps.across + k)
                                    : _mm512_setzero_ps();
        turn(square);
        for (int i = 0; i < LANES; i++) _mm512_store_ps(panel + (k + i) * PANEL, factor * square[i]);
    }
}

/* ROWS rows, whose sums stay in registers: `vectors` and `is_fused` are constants once this is inlined. */
INLINE void tile(int vectors, bool is_fused, Form form, Part part, ptrdiff_t row) {
    const float *left = part.left + row * form.left.down;
    __m512 sums[ROWS][2] = {0};
    for (int k = 0; k < form.terms; k++, left += form.left.across)
        for (int i = 0; i < ROWS; i++)
            for (int j = 0; j < vectors; j++) {
                __m512 a = _mm512_set1_ps(left[i * form.left.down]);
                __m512 b = _mm512_load_ps(part.panel + k * PANEL + j * LANES);
                if (is_fused) sums[i][j] = _mm512_fmadd_ps(a, b, sums[i][j]);
                else sums[i][j] += rounded(a * b);
            }
#pragma GCC unroll 8
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < vectors; j++) {
            ptrdiff_t at = (row + i) * form.columns + j * LANES;
            __mmask16 own = first(part.columns - j * LANES);
            __m512 start = part.start ? _mm512_maskz_loadu_ps(own, part.start + at) : _mm512_setzero_ps();
            _mm512_mask_storeu_ps(part.out + at, own, start + sums[i][j]);
        }
}

/* The last tile overlaps the one before. */
INLINE void tiles(int vectors, Form form, Part part) {
    for (ptrdiff_t next = 0; next < form.rows; next += ROWS) {
        ptrdiff_t row = next + ROWS < form.rows ? next : form.rows - ROWS;
        if (form.is_fused) tile(vectors, true, form, part, row);
        else tile(vectors, false, form, part, row);
    }
}

/* out = start + left (factor right). `out` is contiguous and apart from the others. So is `start`, which is one
 * matrix for all, or NULL for 0.
 */
WIDE void multiply(const Form *given, const float *start, float factor, const float *left, const float *right,
                   float *out) {
    float panel[MOST_TERMS * PANEL] __attribute__((aligned(64)));
    Form form = *given;
    for (ptrdiff_t index = 0; index < form.count; index++) {
        for (ptrdiff_t column = 0; column < form.columns; column += PANEL) {
            int columns = form.columns - column < PANEL ? form.columns - column : PANEL;
            for (int j = 0; j < columns; j += LANES)
                pack(right + (column + j) * form.right.across, form.right, form.terms, columns - j, factor,
                     panel + j);
            Part part = {left, panel, start ? start + column : NULL, out + column, columns};
            if (columns <= LANES) tiles(1, form, part);
            else tiles(2, form, part);
        }
        left += form.left.next, right += form.right.next, out += form.rows * form.columns;
    }
}

#endif
