/* The losses of many sequences, without a backward pass.
 *
 * What a sequence has in common with the start of the one before is not computed again. The rest of each
 * follows the last with no gap, so a pass holds pieces of several. Every sum runs as in `forward`, so a
 * sequence's losses have the same bits among any others, as long as the model's values are finite.
 */

typedef struct {
    Pass pass; /* First, so that `attend_in_pieces` finds the rest. */
    Piece pieces[CONTEXT];
    int count;
    Woven woven;
    Openings openings;
    AddMlp *add_mlp;
    int length;
    const int8_t *tokens; /* [row, length] */
    const int8_t *shared; /* [row + 1]: how many first places the row before has too. The last is 0. */
    double *losses;       /* [row, length - 1] */
} Scoring;

/* A column's woven query, key and value. The first layer's stay in the table. */
INLINE const float *mixed_of(const Scoring *scoring, const Layer *layer, int column) {
    int width = scoring->pass.model.width;
    if (layer == scoring->pass.layers) return scoring->openings.of_column[column] + width;
    return layer->mixed + column * 3 * width;
}

INLINE void attend_in_bundles(int heads, const Scoring *scoring, const Layer *layer) {
    const Pass *pass = &scoring->pass;
    Woven woven = scoring->woven;
    int width = pass->model.width, size = width / pass->model.heads, row = 2 * width;
    float *kept = woven.kept + (layer - pass->layers) * CONTEXT * row;
    for (const Piece *next = scoring->pieces; next < scoring->pieces + scoring->count; next++) {
        Piece piece = *next;
        const float *mixed[CONTEXT];
        for (int t = 0; t < piece.count; t++) {
            mixed[t] = mixed_of(scoring, layer, piece.column + t);
            memcpy(kept + (piece.place + t) * row, mixed[t] + width, sizeof(float) * row);
        }
        for (int first = 0; first < width; first += heads * size) {
            float *attended = woven.attended + first / heads * WOVEN;
            Bundle bundle = {woven.queries, attended, kept + first, kept + width + first, row};
            for (int t = 0; t < piece.count; t++)
                weave_query(heads, size, mixed[t] + first, bundle.queries + t * heads);
            attend_to_piece(heads, size, bundle, piece);
        }
    }
    for (int first = 0; first < width; first += heads * size)
        unweave(heads, size, pass->span, woven.attended + first / heads * WOVEN, layer->attended + first * CONTEXT);
}

static void attend_in_pieces(const Pass *pass, const Layer *layer) {
    int heads = bundled_heads(&pass->model);
    if (heads == 4) attend_in_bundles(4, (const Scoring *)pass, layer);
    if (heads == 2) attend_in_bundles(2, (const Scoring *)pass, layer);
    if (heads == 1) attend_in_bundles(1, (const Scoring *)pass, layer);
}

/* Write the losses of the pieces so far, also for the following rows that share their places. */
static void score_pieces(Scoring *scoring) {
    int length = scoring->length;
    exchange_residuals(false, &scoring->openings, &scoring->pass);
    predict(&scoring->pass, mix_by_place, attend_in_pieces, scoring->add_mlp);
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
