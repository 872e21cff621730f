/* The losses of many sequences, without a backward pass.
 *
 * What a sequence has in common with the start of the one before is not computed again. The rest of each
 * follows the last with no gap, so a pass holds pieces of several. Every sum runs as in `forward`, so a
 * sequence's losses have the same bits among any others, as long as the model's values are finite.
 */

enum { KEPT = CONTEXT + 16 }; /* A row of keys, with room for a vector that starts at the last. */

typedef struct {
    int row;          /* Its sequence. */
    int column;       /* Where it starts in the pass. */
    int place, count; /* Where it starts in the sequence, and its length. */
} Piece;

typedef struct {
    Pass pass; /* First, so that `attend_in_pieces` finds the rest. */
    Piece pieces[CONTEXT];
    int count;
    float *kept; /* [layer, 2 width, KEPT]: the keys and values of the latest sequence, by place. */
    Openings openings;
    int length;
    const int8_t *tokens; /* [row, length] */
    const int8_t *shared; /* [row + 1]: how many first places the row before has too. The last is 0. */
    double *losses;       /* [row, length - 1] */
} Scoring;

/* One head's scores for `rows` keys, and their largest. A lane sees those up to its number in `last_seen`. */
INLINE Vector compare(int rows, int size, const float *key, const float *query, Vector last_seen, float *out) {
    Vector sums[8] = {0};
    for (int i = 0; i < size; i++)
        for (int j = 0; j < rows; j++) ADD_PRODUCT(sums[j], all(key[i * KEPT + j]), CELL(query, i, 0));
    for (int j = 0; j < rows; j++)
        CELL(out, j, 0) = sums[j] = choose(last_seen < (float)j, all(-INFINITY), sums[j]);
    for (int half = rows / 2; half; half /= 2)
        for (int j = 0; j < half; j++) sums[j] = larger(sums[j], sums[j + half]);
    return sums[0];
}

/* `rows` features of the values, weighted by `odds` times `share`. The lanes in `stays` are not written. */
INLINE void mix(int rows, int keys, const float *value, const float *odds, Vector share, Mask stays, float *out) {
    Vector sums[8] = {0};
    for (int j = 0; j < keys; j++) {
        Vector weight = CELL(odds, j, 0) * share;
        for (int i = 0; i < rows; i++) ADD_PRODUCT(sums[i], all(value[i * KEPT + j]), weight);
    }
    for (int i = 0; i < rows; i++) CELL(out, i, 0) = choose(stays, CELL(out, i, 0), sums[i]);
}

/* For the vector of columns at t. Its lanes before the piece stay as they are.
 * All heads take a stage before any takes the next, so that the processor need not wait for a stage's last result.
 */
INLINE void attend_at(const Pass *pass, const Layer *layer, const float *kept, Piece piece, int t) {
    int width = pass->model.width, heads = pass->model.heads, size = width / heads;
    int place = piece.place + t - piece.column, end = piece.place + piece.count;
    int keys = place + LANES < end ? place + LANES : end;
    float *by_head = layer->before_attention.output; /* Its largest score, and then 1 / its denominator. */
    Vector lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    Vector places = larger(lanes + (float)place, all(0));
    Mask is_earlier = lanes < (float)(piece.column - t);
#define SCORES(j) (layer->attention + (head * CONTEXT + (j)) * CONTEXT)
    for (int head = 0; head < heads; head++) {
        const float *key = kept + head * size * KEPT, *query = layer->mixed + head * size * CONTEXT + t;
        Vector top = all(-INFINITY);
        int j = 0;
        for (; j + 4 < keys; j += 8)
            top = larger(compare(8, size, key + j, query, places - (float)j, SCORES(j)), top);
        if (j < keys) top = larger(compare(4, size, key + j, query, places - (float)j, SCORES(j)), top);
        CELL(by_head, head, 0) = top;
    }
    for (int head = 0; head < heads; head++) {
        Vector total = all(0), top = CELL(by_head, head, 0);
        for (int j = 0; j < keys; j += 4) weigh(4, SCORES(j), top, 1 / sqrtf(size), SCORES(j), &total);
        CELL(by_head, head, 0) = 1 / total;
    }
    const float *values = kept + width * KEPT;
    float *out = layer->attended + t;
    for (int head = 0, i = 0; head < heads; head++) {
        Vector share = CELL(by_head, head, 0);
        int last = i + size;
        for (; i + 8 <= last; i += 8)
            mix(8, keys, values + i * KEPT, SCORES(0), share, is_earlier, out + i * CONTEXT);
        for (; i + 4 <= last; i += 4)
            mix(4, keys, values + i * KEPT, SCORES(0), share, is_earlier, out + i * CONTEXT);
        for (; i < last; i++) mix(1, keys, values + i * KEPT, SCORES(0), share, is_earlier, out + i * CONTEXT);
    }
#undef SCORES
}

static void attend_in_pieces(const Pass *pass, const Layer *layer) {
    const Scoring *scoring = (const Scoring *)pass;
    int width = pass->model.width;
    float *kept = scoring->kept + (layer - pass->layers) * 2 * width * KEPT;
    const float *keys = layer->mixed + width * CONTEXT;
    for (int index = 0; index < scoring->count; index++) {
        Piece piece = scoring->pieces[index];
        for (int t = 0; t < piece.count; t += LANES)
            for (int i = 0; i < 2 * width; i++)
                AT(kept + i * KEPT + piece.place + t) = CELL(keys, i, piece.column + t);
        for (int t = piece.column / LANES * LANES; t < piece.column + piece.count; t += LANES)
            attend_at(pass, layer, kept, piece, t);
    }
}

/* Write the losses of the pieces so far, also for the following rows that share their places. */
static void score_pieces(Scoring *scoring) {
    int length = scoring->length;
    exchange_all(false, &scoring->openings, &scoring->pass);
    predict(&scoring->pass, attend_in_pieces);
    for (Piece *piece = scoring->pieces; piece < scoring->pieces + scoring->count; piece++)
        for (int t = piece->place, column = piece->column; t < piece->place + piece->count; t++, column++)
            for (int row = piece->row; row == piece->row || scoring->shared[row] > t; row++) {
                int next = scoring->tokens[row * length + t + 1];
                scoring->losses[row * (length - 1) + t] = loss(&scoring->pass, column, next);
            }
    scoring->pass.places = scoring->count = 0;
}

/* Queue those of the next row's places that it does not share. */
static void score(Scoring *scoring, int row, int places) {
    Pass *pass = &scoring->pass;
    for (int first = scoring->shared[row], count; first < places; first += count) {
        count = places - first < CONTEXT - pass->places ? places - first : CONTEXT - pass->places;
        scoring->pieces[scoring->count++] = (Piece){row, pass->places, first, count};
        for (int t = first; t < first + count; t++, widen(pass, 1))
            point_at(&scoring->openings, pass, scoring->tokens + row * scoring->length, t);
        if (pass->places == CONTEXT) score_pieces(scoring);
    }
}
