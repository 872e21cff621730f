/* microgpt's forward pass over one sequence: the model of model.py.
 *
 * Activations are [feature, CONTEXT], so a vector holds neighbouring places. Norms and softmaxes then need
 * no sum across lanes, and any vocabulary or head size fits. Vectors that hold only padding are skipped.
 */

enum { CONTEXT = 32 };

/* The order of the weights, as in model.py: two embeddings, four matrices a layer, and the head. */
enum { TOKENS, POSITIONS, FIRST_LAYER };
enum { ATTENTION_IN, ATTENTION_OUT, MLP_IN, MLP_OUT, PER_LAYER };

/* Matrices are [input, output]. native.py has the same structure. */
typedef struct {
    int32_t vocabulary, width, layers, heads;
    float *const *weights;
} Model;

typedef struct {
    float *output; /* [width, CONTEXT] */
    float *scale;  /* [CONTEXT] */
} Norm;

/* What the backward pass needs of a layer. */
typedef struct {
    Norm before_attention, before_mlp;
    float *mixed;     /* [3 width, CONTEXT]: queries, keys and values. Scoring has them by place. */
    float *attention; /* [head, key's place, CONTEXT]. Scoring has none. */
    float *attended;  /* [width, CONTEXT] */
    float *hidden;    /* [4 width, CONTEXT], after the ReLU */
} Layer;

typedef struct {
    Model model;
    int places; /* The columns in use: one for each token that the model reads. */
    int span;   /* The same, rounded up to whole vectors. */
    Norm embedded;
    Layer *layers;
    float *residual;      /* [width, CONTEXT] */
    float *logits;        /* [vocabulary, CONTEXT] */
    float *probabilities; /* [vocabulary, CONTEXT] */
    float largest[CONTEXT], total[CONTEXT]; /* Of each place's logits, and of exp(logit - largest). */
} Pass;

#define EACH_VECTOR(t, pass) for (int t = 0, span = (pass)->span; t < span; t += LANES)
#define CELL(array, row, t) AT((array) + (row) * CONTEXT + (t))

/* An array [feature, CONTEXT] as the left side of a product, and its transpose. */
INLINE Strided by_feature(const float *array) { return (Strided){array, CONTEXT, 1}; }
INLINE Strided by_place(const float *array) { return (Strided){array, 1, CONTEXT}; }

/* out [rows, CONTEXT] = a [rows, terms] b [terms, CONTEXT] */
INLINE void at_each_place(const Pass *pass, int rows, int terms, Strided a, const float *b, float *out) {
    product(rows, pass->span, terms, a, b, CONTEXT, out, CONTEXT, PLAIN);
}

INLINE void linear(const Pass *pass, const float *matrix, int inputs, int outputs, const float *x, float *y,
                   Result result) {
    product(outputs, pass->span, inputs, (Strided){matrix, 1, outputs}, x, CONTEXT, y, CONTEXT, result);
}

static void normalise(const Pass *pass, const float *x, Norm norm) {
    int width = pass->model.width;
    EACH_VECTOR(t, pass) {
        Vector squares = all(0);
        for (int i = 0; i < width; i++) ADD_PRODUCT(squares, CELL(x, i, t), CELL(x, i, t));
        Vector scale = 1 / root(squares / (float)width + 1e-5f);
        AT(norm.scale + t) = scale;
        for (int i = 0; i < width; i++) CELL(norm.output, i, t) = CELL(x, i, t) * scale;
    }
}

/* The numerators of `count` rows of a softmax, `step` floats apart, which it adds to `total`. */
INLINE void weigh(int count, int step, const float *scores, Vector top, float scale, float *out, Vector *total) {
    Vector x[4];
    for (int i = 0; i < count; i++) x[i] = (AT(scores + i * step) - top) * scale;
    exponentiate(count, x);
    for (int i = 0; i < count; i++) *total += AT(out + i * step) = x[i];
}

/* Over the first `rows` of `scores` times `scale`, for the vector of places at t. Returns the denominator. */
INLINE Vector softmax(const float *scores, int rows, int t, float scale, float *out, Vector *largest) {
    Vector top = CELL(scores, 0, t), total = all(0);
    for (int i = 1; i < rows; i++) top = larger(CELL(scores, i, t), top);
    int at = t, end = t + rows * CONTEXT;
    for (; at + 4 * CONTEXT <= end; at += 4 * CONTEXT) weigh(4, CONTEXT, scores + at, top, scale, out + at, &total);
    for (; at < end; at += CONTEXT) weigh(1, CONTEXT, scores + at, top, scale, out + at, &total);
    Vector share = 1 / total;
    for (int i = 0; i < rows; i++) CELL(out, i, t) *= share;
    *largest = top;
    return total;
}

/* The number of keys that some query of the vector at t may see. */
INLINE int visible(const Pass *pass, int t) { return t + LANES < pass->places ? t + LANES : pass->places; }

static void attend(const Pass *pass, const Layer *layer) {
    int width = pass->model.width, size = width / pass->model.heads, places = pass->places;
    Vector lanes, unused;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    for (int head = 0; head < pass->model.heads; head++) {
        const float *query = layer->mixed + head * size * CONTEXT;
        const float *key = query + width * CONTEXT, *value = key + width * CONTEXT;
        float *attention = layer->attention + head * CONTEXT * CONTEXT;
        float *attended = layer->attended + head * size * CONTEXT;
        at_each_place(pass, places, size, by_place(key), query, attention);
        EACH_VECTOR(t, pass) {
            int keys = visible(pass, t);
            for (int j = t + 1; j < keys; j++)
                CELL(attention, j, t) = choose(lanes < (float)(j - t), all(-INFINITY), CELL(attention, j, t));
            softmax(attention, keys, t, 1 / sqrtf(size), attention, &unused);
            for (int j = keys; j < places; j++) CELL(attention, j, t) = all(0);
        }
        at_each_place(pass, size, places, by_feature(value), attention, attended);
    }
}

/* The last vector's spare lanes start from 0 and stay finite. No real place sees them. */
static void clear(Pass *pass) {
    pass->places = 0;
    memset(pass->residual, 0, sizeof(float) * pass->model.width * CONTEXT);
}

static void widen(Pass *pass, int columns) {
    pass->places += columns;
    pass->span = (pass->places + LANES - 1) / LANES * LANES;
}

/* Add `count` tokens of a sequence, from the place `first`, as the next columns. */
static void embed(Pass *pass, const int8_t *tokens, int first, int count) {
    float *const *weights = pass->model.weights, *x = pass->residual + pass->places;
    int width = pass->model.width;
    for (int t = first; t < first + count; t++, x++) {
        const float *token = weights[TOKENS] + tokens[t] * width, *position = weights[POSITIONS] + t * width;
        for (int i = 0; i < width; i++) x[i * CONTEXT] = token[i] + position[i];
    }
    widen(pass, count);
}

INLINE void mix_for_attention(const Pass *pass, int index) {
    const Layer *layer = pass->layers + index;
    const float *matrix = pass->model.weights[FIRST_LAYER + index * PER_LAYER + ATTENTION_IN];
    int width = pass->model.width;
    normalise(pass, pass->residual, layer->before_attention);
    linear(pass, matrix, width, 3 * width, layer->before_attention.output, layer->mixed, PLAIN);
}

typedef void MixForAttention(const Pass *, int);

/* After `embed`: all up to the first attention, for which a column needs no other. */
INLINE void open_columns(const Pass *pass, MixForAttention mix_for_attention) {
    normalise(pass, pass->residual, pass->embedded);
    memcpy(pass->residual, pass->embedded.output, sizeof(float) * pass->model.width * CONTEXT);
    mix_for_attention(pass, 0);
}

/* To the residual, from its norm. `weights` are the layer's. */
static void add_mlp(const Pass *pass, const Layer *layer, float *const *weights) {
    int width = pass->model.width;
    linear(pass, weights[MLP_IN], width, 4 * width, layer->before_mlp.output, layer->hidden, RECTIFIED);
    linear(pass, weights[MLP_OUT], 4 * width, width, layer->hidden, pass->residual, ADDED);
}

typedef void AddMlp(const Pass *, const Layer *, float *const *);

/* Leave the prediction after each opened column in `pass`. Only `attend` must know their sequences. */
INLINE void predict(Pass *pass, MixForAttention mix_for_attention, void attend(const Pass *, const Layer *),
                    AddMlp add_mlp) {
    float *const *weights = pass->model.weights + FIRST_LAYER, *x = pass->residual;
    int width = pass->model.width, vocabulary = pass->model.vocabulary;
    for (int index = 0; index < pass->model.layers; index++, weights += PER_LAYER) {
        const Layer *layer = pass->layers + index;
        if (index) mix_for_attention(pass, index);
        attend(pass, layer);
        linear(pass, weights[ATTENTION_OUT], width, width, layer->attended, x, ADDED);
        normalise(pass, x, layer->before_mlp);
        add_mlp(pass, layer, weights);
    }

    linear(pass, *weights, width, vocabulary, x, pass->logits, PLAIN);
    EACH_VECTOR(t, pass) {
        Vector largest;
        AT(pass->total + t) = softmax(pass->logits, vocabulary, t, 1, pass->probabilities, &largest);
        AT(pass->largest + t) = largest;
    }
}

/* Read the first `places` tokens of one sequence. */
static void forward(Pass *pass, const int8_t *tokens, int places) {
    clear(pass);
    embed(pass, tokens, 0, places);
    open_columns(pass, mix_for_attention);
    predict(pass, mix_for_attention, attend, add_mlp);
}

/* From the logits, as an unlikely token's probability underflows. */
INLINE float loss(const Pass *pass, int place, int next) {
    return pass->largest[place] - pass->logits[next * CONTEXT + place] + logf(pass->total[place]);
}
