/* The MLP for scoring. In a trained model the ReLU lets only about a tenth of the units through.
 *
 * Here a vector holds neighbouring features of one place, so each place can leave out its own idle units. The other
 * terms are summed as in `add_mlp`. That changes no loss, unless a weight is not finite.
 */

enum { WORD = 64, TOGETHER = 4 }; /* The units of a mask, and the places whose sums take turns. */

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

/* x [TOGETHER, width] += hidden [TOGETHER, 4 width] matrix, for the first 1 or 2 `vectors` of each row of x.
 * `active` has a bit for each of hidden's numbers that is not 0.
 */
INLINE void add_active(int vectors, int width, const uint64_t *active, const float *hidden, const float *matrix,
                       float *x) {
    Vector sums[TOGETHER][2];
    for (int t = 0; t < TOGETHER; t++)
        for (int j = 0; j < vectors; j++) sums[t][j] = AT(x + t * width + j * LANES);
    for (int words = 4 * width / WORD, word = 0; word < words; word++, hidden += WORD, matrix += WORD * width) {
        uint64_t left[TOGETHER], idle[TOGETHER], any = 0;
        for (int t = 0; t < TOGETHER; t++) any |= left[t] = active[t * words + word], idle[t] = ~left[t];
        while (any) {
            any = 0;
            for (int t = 0; t < TOGETHER; t++) {
                /* A place that has run out adds an idle unit's 0, which is quicker than a branch. */
                size_t unit = __builtin_ctzll(left[t] ? left[t] : idle[t]);
                for (int j = 0; j < vectors; j++)
                    ADD_PRODUCT(sums[t][j], all(hidden[t * 4 * width + unit]), AT(matrix + unit * width + j * LANES));
                any |= left[t] &= left[t] - 1;
            }
        }
    }
    for (int t = 0; t < TOGETHER; t++)
        for (int j = 0; j < vectors; j++) AT(x + t * width + j * LANES) = sums[t][j];
}

static void add_sparse_mlp(const Pass *pass, const Layer *layer, float *const *weights) {
    int width = pass->model.width, units = 4 * width, words = units / WORD, span = pass->span, count = 0;
    /* These two are [place, feature] here. What was attended is no longer needed, so its room takes the residual. */
    float *hidden = layer->hidden, *x = layer->attended, *rows[CONTEXT];
    uint64_t active[span * words];
    product(span, units, width, by_place(layer->before_mlp.output), weights[MLP_IN], units, hidden, units, RECTIFIED);
    for (int word = 0; word < span * words; word++) {
        uint64_t bits = 0;
        for (int i = 0; i < WORD; i += LANES) bits |= nonzero(AT(hidden + word * WORD + i)) << i;
        count += __builtin_popcountll(active[word] = bits);
    }
    for (int t = 0; t < span; t++) rows[t] = x + t * width;
    exchange(true, pass, rows, pass->residual);
    if (count > span * units / 4) /* With so many active, the whole product is as quick. */
        product(span, width, units, (Strided){hidden, units, 1}, weights[MLP_OUT], width, x, width, ADDED);
    else
        for (int t = 0; t < span; t += TOGETHER) {
            const uint64_t *own = active + t * words;
            int i = 0;
            for (; i + 2 * LANES <= width; i += 2 * LANES)
                add_active(2, width, own, hidden + t * units, weights[MLP_OUT] + i, rows[t] + i);
            if (i < width) add_active(1, width, own, hidden + t * units, weights[MLP_OUT] + i, rows[t] + i);
        }
    exchange(false, pass, rows, pass->residual);
}
