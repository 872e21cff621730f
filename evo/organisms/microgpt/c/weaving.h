/* The order in which scoring's attention wants its numbers: the heads of a bundle side by side. */

enum { WOVEN = 4 * (CONTEXT + SIDE) }; /* A row [place, head], with room for a write past its end. */

typedef struct {
    float *queries;  /* [feature of a head, WOVEN], of one bundle and one piece. */
    float *attended; /* [bundle, feature of a head, WOVEN], by column. */
    float *kept;     /* [layer, place, 2 width]: the keys and values of the latest sequence. */
} Woven;

static int bundled_heads(const Model *model) { return model->heads % 2 ? 1 : model->heads % 4 ? 2 : 4; }

/* Copy an ATTENTION_IN so that each bundle's outputs come as [feature of a head, head]. */
static void weave_matrix(const Model *model, const float *matrix, float *woven) {
    int heads = bundled_heads(model), size = model->width / model->heads;
    for (int first = 0; first < 3 * model->width * model->width; first += heads * size)
        for (int head = 0; head < heads; head++)
            for (int i = 0; i < size; i++) woven[first + i * heads + head] = matrix[first + head * size + i];
}

/* As `mix_for_attention`, for a pass with woven weights. `mixed` is [place, 3 width] here. */
static void mix_by_place(const Pass *pass, int index) {
    const Layer *layer = pass->layers + index;
    const float *matrix = pass->model.weights[FIRST_LAYER + index * PER_LAYER + ATTENTION_IN];
    int width = pass->model.width, row = 3 * width;
    normalise(pass, pass->residual, layer->before_attention);
    product(pass->places, row, width, by_place(layer->before_attention.output), matrix, row, layer->mixed, row, PLAIN);
}

/* Copy one place's query for a bundle, which is [feature of a head, head], into its column of `woven`. */
INLINE void weave_query(int heads, int size, const float *query, float *woven) {
    for (int i = 0; i < size; i++) memcpy(woven + i * WOVEN, query + i * heads, sizeof(float) * heads);
}

/* Copy a bundle's results into `columns` [head, size, CONTEXT]. */
INLINE void unweave(int heads, int size, int span, const float *woven, float *columns) {
    for (int t = 0; t < span; t += SIDE)
        for (int i = 0; i < size; i++) {
            Side sides[4];
            for (int k = 0; k < heads; k++) sides[k] = *(const Side *)(woven + i * WOVEN + heads * t + k * SIDE);
            if (heads > 1) turn(heads, SIDE, sides);
            for (int k = 0; k < heads; k++) *(Side *)(columns + (k * size + i) * CONTEXT + t) = sides[k];
        }
}
