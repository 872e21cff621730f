/* What `open_columns` gives depends on a token and its place alone, so scoring computes each such pair once. */

typedef struct {
    float *table; /* [row, 4 width]: the residual, and the woven query, key and value. */
    int rows;     /* In use. The first is for spare lanes, and has only a residual, of zeros. */
    int16_t row_of[INT8_MAX + 1][CONTEXT]; /* By token and place. */
    float *of_column[CONTEXT];             /* The rows of the pass that is being filled. */
} Openings;

INLINE void exchange_residuals(bool into_rows, Openings *openings, const Pass *pass) {
    for (int t = pass->places; t < pass->span; t++) openings->of_column[t] = openings->table;
    exchange(into_rows, pass, openings->of_column, pass->residual);
}

/* For so many sequences. The caller frees the table, which is NULL if memory ran out. */
static void begin_openings(Openings *openings, const Model *model, int count) {
    size_t row = sizeof(float) * 4 * model->width, tokens = count < model->vocabulary ? count : model->vocabulary;
    *openings = (Openings){.table = aligned_alloc(64, row * (1 + tokens * CONTEXT)), .rows = 1};
}

/* Make the next column that of a pair, whose row this looks up. */
INLINE void point_at(Openings *openings, const Pass *pass, const int8_t *tokens, int t) {
    size_t row = openings->row_of[tokens[t]][t];
    openings->of_column[pass->places] = openings->table + row * 4 * pass->model.width;
}

/* Compute the queued pairs. */
static void keep_openings(Openings *openings, Pass *pass) {
    int width = pass->model.width;
    open_columns(pass, mix_by_place);
    for (int t = 0; t < pass->places; t++)
        memcpy(openings->of_column[t] + width, pass->layers->mixed + t * 3 * width, sizeof(float) * 3 * width);
    exchange_residuals(true, openings, pass);
    memset(openings->table, 0, sizeof(float) * width); /* Spare lanes may write there. */
    clear(pass);
}

/* Queue the new pairs among a sequence's places from `first` up to `end`. */
static void add_openings(Openings *openings, Pass *pass, const int8_t *tokens, int first, int end) {
    for (int t = first; t < end; t++) {
        if (openings->row_of[tokens[t]][t]) continue;
        openings->row_of[tokens[t]][t] = openings->rows++;
        point_at(openings, pass, tokens, t);
        embed(pass, tokens, t, 1);
        if (pass->places == CONTEXT) keep_openings(openings, pass);
    }
}
