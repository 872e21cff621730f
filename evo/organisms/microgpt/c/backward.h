/* The gradient of a sequence's mean loss. `d_x` is the derivative of that loss by x, laid out like x. */

typedef struct {
    float **weights;  /* The result: one array for each of the model's. */
    float *residual;  /* [width, CONTEXT] */
    float *narrow;    /* [width, CONTEXT] */
    float *wide;      /* [4 width, CONTEXT] */
    float *scores;    /* [CONTEXT, CONTEXT] */
    float *turned;    /* [CONTEXT, the larger of 4 width and the vocabulary]: room for a transpose. */
} Gradient;

/* Of y = x matrix: write d_matrix and d_x. */
static void linear_back(const Pass *pass, const Gradient *d, const float *matrix, float *d_matrix, int inputs,
                        int outputs, const float *x, float *d_x, const float *d_y) {
    int places = pass->places, whole = outputs / LANES * LANES, row = in_whole_sides(outputs);
    transpose(outputs, places, d_y, CONTEXT, d->turned, row);
    product(inputs, whole, places, by_feature(x), d->turned, row, d_matrix, outputs, PLAIN);
    if (whole < outputs) { /* The vocabulary's ragged end: a last vector that overlaps the one before. */
        int last = outputs - LANES;
        product(inputs, LANES, places, by_feature(x), d->turned + last, row, d_matrix + last, outputs, PLAIN);
    }
    at_each_place(pass, inputs, outputs, (Strided){matrix, outputs, 1}, d_y, d_x);
}

/* Add to d_x. */
static void normalise_back(const Pass *pass, Norm norm, const float *d_output, float *d_x) {
    int width = pass->model.width;
    EACH_VECTOR(t, pass) {
        Vector along = all(0), scale = AT(norm.scale + t);
        for (int i = 0; i < width; i++) ADD_PRODUCT(along, CELL(d_output, i, t), CELL(norm.output, i, t));
        along /= (float)width;
        for (int i = 0; i < width; i++)
            CELL(d_x, i, t) += scale * (CELL(d_output, i, t) - along * CELL(norm.output, i, t));
    }
}

static void attend_back(const Pass *pass, const Gradient *d, const Layer *layer, const float *d_attended,
                        float *d_mixed) {
    int width = pass->model.width, size = width / pass->model.heads, places = pass->places;
    float *d_scores = d->scores, scale = 1 / sqrtf(size);
    /* A transpose has the keys' places in its lanes, so the spare ones must be 0 in what it is made from. */
    size_t spare = sizeof(float) * (pass->span - places) * CONTEXT;
    memset(d_scores + places * CONTEXT, 0, spare);
    for (int head = 0; head < pass->model.heads; head++) {
        int first = head * size * CONTEXT, next = width * CONTEXT;
        const float *query = layer->mixed + first, *key = query + next, *value = key + next;
        float *d_query = d_mixed + first, *d_key = d_query + next, *d_value = d_key + next;
        float *attention = layer->attention + head * CONTEXT * CONTEXT;

        memset(attention + places * CONTEXT, 0, spare);
        transpose(pass->span, places, attention, CONTEXT, d->turned, CONTEXT);
        at_each_place(pass, size, places, by_feature(d_attended + first), d->turned, d_value);

        at_each_place(pass, places, size, by_place(value), d_attended + first, d_scores);
        EACH_VECTOR(t, pass) {
            Vector mean = all(0);
            for (int j = 0; j < visible(pass, t); j++)
                ADD_PRODUCT(mean, CELL(attention, j, t), CELL(d_scores, j, t));
            for (int j = 0; j < places; j++)
                CELL(d_scores, j, t) = (CELL(d_scores, j, t) - mean) * CELL(attention, j, t) * scale;
        }
        at_each_place(pass, size, places, by_feature(key), d_scores, d_query);
        transpose(pass->span, places, d_scores, CONTEXT, d->turned, CONTEXT);
        at_each_place(pass, size, places, by_feature(query), d->turned, d_key);
    }
}

/* After `forward`, whose probabilities it uses up. `tokens` has one more than were read. */
static void backward(Pass *pass, const Gradient *d, const int8_t *tokens) {
    int width = pass->model.width, vocabulary = pass->model.vocabulary, places = pass->places;
    int head = FIRST_LAYER + PER_LAYER * pass->model.layers;
    float *const *weights = pass->model.weights + head, **d_weights = d->weights + head;
    float *d_x = d->residual, *narrow = d->narrow, *wide = d->wide;

    float *d_logits = pass->probabilities, share[CONTEXT] = {0};
    for (int t = 0; t < places; t++) {
        d_logits[tokens[t + 1] * CONTEXT + t] -= 1;
        share[t] = 1.f / places;
    }
    EACH_VECTOR(t, pass)
        for (int i = 0; i < vocabulary; i++) CELL(d_logits, i, t) *= AT(share + t);
    linear_back(pass, d, *weights, *d_weights, width, vocabulary, pass->residual, d_x, d_logits);

    for (int index = pass->model.layers - 1; index >= 0; index--) {
        const Layer *layer = pass->layers + index;
        const float *hidden = layer->hidden;
        weights -= PER_LAYER, d_weights -= PER_LAYER;
        linear_back(pass, d, weights[MLP_OUT], d_weights[MLP_OUT], 4 * width, width, hidden, wide, d_x);
        EACH_VECTOR(t, pass)
            for (int i = 0; i < 4 * width; i++)
                CELL(wide, i, t) = zero_where(CELL(hidden, i, t) <= 0.f, CELL(wide, i, t));
        linear_back(pass, d, weights[MLP_IN], d_weights[MLP_IN], width, 4 * width, layer->before_mlp.output,
                    narrow, wide);
        normalise_back(pass, layer->before_mlp, narrow, d_x);
        linear_back(pass, d, weights[ATTENTION_OUT], d_weights[ATTENTION_OUT], width, width, layer->attended,
                    narrow, d_x);
        attend_back(pass, d, layer, narrow, wide);
        linear_back(pass, d, weights[ATTENTION_IN], d_weights[ATTENTION_IN], width, 3 * width,
                    layer->before_attention.output, narrow, wide);
        normalise_back(pass, layer->before_attention, narrow, d_x);
    }

    float *d_tokens = d->weights[TOKENS], *d_positions = d->weights[POSITIONS];
    memset(narrow, 0, sizeof(float) * width * CONTEXT);
    normalise_back(pass, pass->embedded, d_x, narrow);
    transpose(width, places, narrow, CONTEXT, d_positions, width);
    memset(d_positions + places * width, 0, sizeof(float) * (CONTEXT - places) * width);
    memset(d_tokens, 0, sizeof(float) * vocabulary * width);
    for (int t = 0; t < places; t++)
        for (int i = 0; i < width; i += LANES)
            AT(d_tokens + tokens[t] * width + i) += AT(d_positions + t * width + i);
}
