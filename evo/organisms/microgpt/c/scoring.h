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
    float *woven; /* A `Bundle`'s queries and results, then the keys and values of every bundle in every layer. */
    Openings openings;
    AddMlp *add_mlp;
    int length;
    const int8_t *tokens; /* [row, length] */
    const int8_t *shared; /* [row + 1]: how many first places the row before has too. The last is 0. */
    double *losses;       /* [row, length - 1] */
} Scoring;

static int bundled_heads(const Model *model) { return model->heads % 2 ? 1 : model->heads % 4 ? 2 : 4; }

/* The floats of a `Scoring`'s `woven`. */
static size_t woven_size(const Model *model) {
    size_t bundles = model->layers * model->heads / bundled_heads(model);
    return (2 + 2 * bundles) * (model->width / model->heads) * WOVEN;
}

INLINE void attend_in_bundles(int heads, const Scoring *scoring, const Layer *layer) {
    const Pass *pass = &scoring->pass;
    int width = pass->model.width, size = width / pass->model.heads, part = size * WOVEN;
    float *kept = scoring->woven + (2 + 2 * (layer - pass->layers) * pass->model.heads / heads) * part;
    for (int first = 0; first < width; first += heads * size, kept += 2 * part) {
        Bundle bundle = {scoring->woven, kept, kept + part, scoring->woven + part};
        for (const Piece *piece = scoring->pieces; piece < scoring->pieces + scoring->count; piece++) {
            float *query = layer->mixed + first * CONTEXT + piece->column;
            float *key = query + width * CONTEXT, *value = key + width * CONTEXT;
            weave(true, heads, size, piece->count, query, bundle.queries);
            weave(true, heads, size, piece->count, key, bundle.keys + piece->place * heads);
            weave(true, heads, size, piece->count, value, bundle.values + piece->place * heads);
            attend_to_piece(heads, size, bundle, *piece);
        }
        weave(false, heads, size, pass->span, layer->attended + first * CONTEXT, bundle.attended);
    }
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
    exchange_all(false, &scoring->openings, &scoring->pass);
    predict(&scoring->pass, attend_in_pieces, scoring->add_mlp);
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
