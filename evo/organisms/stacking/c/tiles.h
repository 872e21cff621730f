/* The parts of a small matrix product with AVX-512. Every sum runs in the order of its terms. */

#include <immintrin.h>
#include <stdbool.h>
#include <stddef.h>

#define WIDE __attribute__((target("avx512f")))
#define INLINE static inline __attribute__((always_inline)) WIDE

/* Python keeps to ROWS and MOST_TERMS, and has the same structures. */
enum { LANES = 16, PANEL = 2 * LANES, ROWS = 8, MOST_TERMS = 256 };

typedef struct {
    ptrdiff_t next, down, across; /* In floats. */
} Steps;

typedef struct {
    ptrdiff_t count, rows, terms, columns;
    Steps left, right;
    bool is_fused; /* Whether a term is rounded only as it is added. */
    float zero;    /* Added to a sum that has no bias. With -0, a sum that underflows keeps its sign. */
} Form;

/* Some columns of one product. */
typedef struct {
    const float *left, *panel, *bias;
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
            __mmask16 own = first(part.columns - j * LANES);
            __m512 bias = _mm512_set1_ps(form.zero);
            if (part.bias) bias = _mm512_maskz_loadu_ps(own, part.bias + j * LANES);
            _mm512_mask_storeu_ps(part.out + (row + i) * form.columns + j * LANES, own, bias + sums[i][j]);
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
