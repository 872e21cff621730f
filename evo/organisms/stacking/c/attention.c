/* The arithmetic of `turned_attention`, one head at a time so that its scores stay in the cache. */

#ifdef __x86_64__

#include <math.h>

#include "tiles.h"

/* Of a tensor [sequence, head, place, feature], in floats. Its features are neighbours. */
typedef struct {
    ptrdiff_t sequence, head, place;
} Axes;

/* attention.py has the same structure. There are ROWS to MOST_TERMS places, and ROWS to LANES features. */
typedef struct {
    ptrdiff_t sequences, heads, places, size;
    Axes query, key, value, out;
    __m512 (*exp2)(__m512);
    float widest;
    bool is_causal;
    bool scales_queries; /* As MKL does on AMD's processors. On Intel's it scales the scores. */
} Attention;

typedef struct {
    const float *query, *key, *value;
    float *out;
} Head;

/* For up to `vectors` vectors of queries, from the place `start`. Panels are [row, query]. */
INLINE bool attend_from(int vectors, int start, const Attention *all, Head head, float factor) {
    float queries[LANES * PANEL] __attribute__((aligned(64))), heard[LANES * PANEL] __attribute__((aligned(64)));
    float odds[MOST_TERMS * PANEL] __attribute__((aligned(64)));
    int places = all->places, size = all->size, columns = vectors * LANES;
    for (int j = 0; j < columns; j += LANES)
        pack(head.query + (start + j) * all->query.place, (Steps){0, 1, all->query.place}, size,
             places - start - j, all->scales_queries ? factor : 1, queries + j);
    Form scoring = {1, places, size, PANEL, {0, all->key.place, 1}, .is_fused = true};
    tiles(vectors, scoring, (Part){head.key, queries, NULL, odds, columns});

    float late_factor = all->scales_queries ? 1 : factor;
    for (int key = 0; key < places; key++)
        for (int j = 0; j < columns; j += LANES) {
            __m512 *own = (__m512 *)(odds + key * PANEL + j), scores = rounded(*own * late_factor);
            __mmask16 earlier = all->is_causal && key > start + j ? first(key - start - j) : 0;
            *own = all->exp2(_mm512_mask_add_ps(scores, earlier, scores, _mm512_set1_ps(-INFINITY)));
        }
    Form hearing = {1, size, places, PANEL, {0, 1, all->value.place}, .is_fused = true};
    tiles(vectors, hearing, (Part){head.value, odds, NULL, heard, columns});

    for (int j = 0; j < columns; j += LANES) {
        __m512 total = _mm512_setzero_ps(), square[LANES] = {0};
        for (int key = 0; key < places; key++) total += _mm512_load_ps(odds + key * PANEL + j);
        __mmask16 sound = _mm512_cmp_ps_mask(total, _mm512_set1_ps(1 / all->widest), _CMP_GT_OQ) &
                          _mm512_cmp_ps_mask(total, _mm512_set1_ps(all->widest), _CMP_LT_OQ);
        if (first(places - start - j) & ~sound) return false;
        for (int i = 0; i < size; i++) square[i] = _mm512_div_ps(_mm512_load_ps(heard + i * PANEL + j), total);
        turn(square);
        for (int i = 0; i < LANES && start + j + i < places; i++)
            _mm512_mask_storeu_ps(head.out + (start + j + i) * all->out.place, first(size), square[i]);
    }
    return true;
}

/* False, with `out` half written, if a softmax's denominator or its inverse is not below `widest`. */
WIDE bool attend(const Attention *all, float factor, const float *query, const float *key, const float *value,
                 float *out) {
#define OF_HEAD(tensor) (tensor + sequence * all->tensor.sequence + index * all->tensor.head)
    for (ptrdiff_t sequence = 0; sequence < all->sequences; sequence++)
        for (ptrdiff_t index = 0; index < all->heads; index++)
            for (int start = 0; start < all->places; start += PANEL) {
                Head head = {OF_HEAD(query), OF_HEAD(key), OF_HEAD(value), OF_HEAD(out)};
                bool is_sound = all->places - start <= LANES ? attend_from(1, start, all, head, factor)
                                                             : attend_from(2, start, all, head, factor);
                if (!is_sound) return false;
            }
    return true;
}

#endif
