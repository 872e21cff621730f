/* What `open_columns` gives depends on a token and its place alone, so scoring computes each such pair once. */

typedef struct {
    float *table; /* [row, 4 width]: the residual, the query, the key and the value. */
    int rows;     /* In use. The first is zeros, for spare lanes. */
    int16_t row_of[INT8_MAX + 1][CONTEXT]; /* By token and place. */
    float *of_column[CONTEXT];             /* The rows of the pass that is being filled. */
} Openings;

INLINE void exchange_all(bool into_rows, Openings *openings, const Pass *pass) {
    int width = pass->model.width;
    for (int t = pass->places; t < pass->span; t++) openings->of_column[t] = openings->table;
    exchange(into_rows, pass, openings->of_column, 0, width, pass->residual);
    exchange(into_rows, pass, openings->of_column, width, 3 * width, pass->layers->mixed);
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
    open_columns(pass);
    exchange_all(true, openings, pass);
    memset(openings->table, 0, sizeof(float) * 4 * pass->model.width); /* Spare lanes may write there. */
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
