/* The losses of many sequences, without a backward pass.
 *
 * What a sequence has in common with the start of the one before is not computed again. The rest of each
 * follows the last with no gap, so a pass holds pieces of several. Every sum runs as in `forward`, so a
 * sequence's losses have the same bits among any others.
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
    int length;
    const int8_t *tokens; /* [row, length] */
    const int8_t *shared; /* [row + 1]: how many first places the row before has too. The last is 0. */
    double *losses;       /* [row, length - 1] */
} Scoring;

/* For the vector of columns at t. Its lanes before the piece stay as they are. */
INLINE void attend_at(const Pass *pass, const Layer *layer, const float *kept, Piece piece, int t) {
    int width = pass->model.width, size = width / pass->model.heads, place = piece.place + t - piece.column;
    int end = piece.place + piece.count, keys = place + LANES < end ? place + LANES : end;
    float *scores = layer->attention, *own = layer->before_attention.output;
    Vector lanes, unused;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    for (int first = 0; first < width; first += size) {
        const float *key = kept + first * KEPT, *query = layer->mixed + first * CONTEXT + t;
        strip((keys + 3) / 4 * 4, 1, size, (Strided){key, 1, KEPT}, query, CONTEXT, scores, CONTEXT, false);
        for (int j = place < 0 ? 1 : place + 1; j < keys; j++)
            CELL(scores, j, 0) = choose(lanes < (float)(j - place), all(-INFINITY), CELL(scores, j, 0));
        softmax(scores, keys, 0, 1 / sqrtf(size), scores, &unused);
        Strided values = {key + width * KEPT, KEPT, 1};
        strip(size, 1, keys, values, scores, CONTEXT, own + first * CONTEXT, CONTEXT, false);
    }
    Mask is_earlier = lanes < (float)(piece.column - t);
    for (int i = 0; i < width; i++)
        CELL(layer->attended, i, t) = choose(is_earlier, CELL(layer->attended, i, t), CELL(own, i, 0));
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
    predict(&scoring->pass, attend_in_pieces);
    for (Piece *piece = scoring->pieces; piece < scoring->pieces + scoring->count; piece++)
        for (int t = piece->place, column = piece->column; t < piece->place + piece->count; t++, column++)
            for (int row = piece->row; row == piece->row || scoring->shared[row] > t; row++) {
                int next = scoring->tokens[row * length + t + 1];
                scoring->losses[row * (length - 1) + t] = loss(&scoring->pass, column, next);
            }
    clear(&scoring->pass);
    scoring->count = 0;
}

/* Queue those of the next row's places that it does not share. */
static void score(Scoring *scoring, int row, int places) {
    Pass *pass = &scoring->pass;
    for (int first = scoring->shared[row], count; first < places; first += count) {
        count = places - first < CONTEXT - pass->places ? places - first : CONTEXT - pass->places;
        scoring->pieces[scoring->count++] = (Piece){row, pass->places, first, count};
        embed(pass, scoring->tokens + row * scoring->length, first, count);
        if (pass->places == CONTEXT) score_pieces(scoring);
    }
}
