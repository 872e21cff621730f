/* The MLP for scoring. In a trained model the ReLU lets only about a tenth of the units through.
 *
 * Here a vector holds neighbouring features of one place, so a few places can leave out the units that are idle at all
 * of them. The other terms are summed as in `add_mlp`. That changes no loss, unless a weight is not finite.
 */

enum { WORD = 64, TOGETHER = 4 }; /* The units of a mask, and the places that share it. */

/* A bit for each lane that is not 0, as NaN is not. */
INLINE uint64_t nonzero(Vector x) {
#if LANES == 16
    return _mm512_cmp_ps_mask(x, all(0), _CMP_NEQ_UQ);
#elif LANES == 8
    return _mm256_movemask_ps((Vector)(x != 0.f));
#else
    Mask bits = (x != 0.f) & (Mask){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

/* Only the second matrix matters: the first is always used whole. */
static bool may_leave_out_units(const Model *model) {
    Mask diverged = {0};
    for (int index = 0; index < model->layers; index++) {
        const float *matrix = model->weights[FIRST_LAYER + index * PER_LAYER + MLP_OUT];
        for (int i = 0; i < 4 * model->width * model->width; i += LANES) diverged |= AT(matrix + i) * 0.f != 0.f;
    }
    return !nonzero((Vector)diverged);
}

/* A bit for each of a word's units that is active at any of a few places. `hidden` is [TOGETHER, units]. */
INLINE uint64_t active_units(const float *hidden, int units) {
    uint64_t bits = 0;
    for (int i = 0; i < WORD; i += LANES) {
        Vector sum = AT(hidden + i); /* None is negative. */
        for (int t = 1; t < TOGETHER; t++) sum += AT(hidden + t * units + i);
        bits |= nonzero(sum) << i;
    }
    return bits;
}

/* x [TOGETHER, width] += hidden [TOGETHER, 4 width] matrix, for the first 1 or 2 `vectors` of each row of x. */
INLINE void add_active(int vectors, size_t width, const uint64_t *active, const float *hidden, const float *matrix,
                       float *x) {
    Vector sums[TOGETHER][2];
    for (int t = 0; t < TOGETHER; t++)
        for (int j = 0; j < vectors; j++) sums[t][j] = AT(x + t * width + j * LANES);
    for (size_t word = 0; word < 4 * width / WORD; word++, hidden += WORD, matrix += WORD * width)
        for (uint64_t left = active[word]; left; left &= left - 1) {
            size_t unit = __builtin_ctzll(left);
            for (int t = 0; t < TOGETHER; t++)
                for (int j = 0; j < vectors; j++)
                    ADD_PRODUCT(sums[t][j], all(hidden[t * 4 * width + unit]), AT(matrix + unit * width + j * LANES));
        }
    for (int t = 0; t < TOGETHER; t++)
        for (int j = 0; j < vectors; j++) AT(x + t * width + j * LANES) = sums[t][j];
}

static void add_sparse_mlp(const Pass *pass, const Layer *layer, float *const *weights) {
    int width = pass->model.width, units = 4 * width, words = units / WORD, span = pass->span, count = 0;
    /* These two are [place, feature] here. What was attended is no longer needed, so its room takes the residual. */
    float *hidden = layer->hidden, *x = layer->attended, *rows[CONTEXT];
    uint64_t active[span / TOGETHER][words];
    product(span, units, width, by_place(layer->before_mlp.output), weights[MLP_IN], units, hidden, units, RECTIFIED);
    for (int t = 0; t < span; t += TOGETHER)
        for (int word = 0; word < words; word++) {
            active[t / TOGETHER][word] = active_units(hidden + t * units + word * WORD, units);
            count += __builtin_popcountll(active[t / TOGETHER][word]);
        }
    for (int t = 0; t < span; t++) rows[t] = x + t * width;
    exchange(true, pass, rows, pass->residual);
    if (count * TOGETHER > span * units * 2 / 3) /* With so many left in, the whole product is as quick. */
        product(span, width, units, (Strided){hidden, units, 1}, weights[MLP_OUT], width, x, width, ADDED);
    else
        for (int t = 0; t < span; t += TOGETHER) {
            const uint64_t *own = active[t / TOGETHER];
            int i = 0;
            for (; i + 2 * LANES <= width; i += 2 * LANES)
                add_active(2, width, own, hidden + t * units, weights[MLP_OUT] + i, rows[t] + i);
            if (i < width) add_active(1, width, own, hidden + t * units, weights[MLP_OUT] + i, rows[t] + i);
        }
    exchange(false, pass, rows, pass->residual);
}
