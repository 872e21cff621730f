/* The functions that native.py calls. Each .c file compiles them with its own LANES.
 *
 * Sequences are rows of `length` tokens, at most CONTEXT + 1, with negative padding at the end. The caller
 * has checked the tokens. A function returns false if memory ran out.
 */

#include "vectors.h"

#include "forward.h"
#include "rows.h"
#include "weaving.h"

#include "adam.h"
#include "backward.h"
#include "bundles.h"
#include "openings.h"
#include "sparse.h"

#include "scoring.h"

/* All the memory of one call. Nothing outlives it, so no result can depend on an earlier individual. */
typedef struct {
    char *start;
    size_t used;
    unsigned float_mode;
    Pass pass;
    Woven woven;
    Gradient gradient;
    size_t parameters;
} Workspace;

typedef enum { READING, SCORING, TRAINING } Purpose;

static int matrices(const Model *model) { return FIRST_LAYER + PER_LAYER * model->layers + 1; }

static size_t matrix_size(const Model *model, int index) {
    static const int squares[] = {[ATTENTION_IN] = 3, [ATTENTION_OUT] = 1, [MLP_IN] = 4, [MLP_OUT] = 4};
    size_t width = model->width;
    if (index == TOKENS || index == matrices(model) - 1) return width * model->vocabulary;
    return width * (index == POSITIONS ? CONTEXT : width * squares[(index - FIRST_LAYER) % PER_LAYER]);
}

/* Whole cache lines. While there is no `start`, this only counts. */
static void *take(Workspace *space, size_t bytes) {
    void *taken = space->start ? space->start + space->used : NULL;
    space->used += (bytes + 63) / 64 * 64;
    return taken;
}

static float *take_rows(Workspace *space, size_t rows) { return take(space, sizeof(float) * rows * CONTEXT); }

static Norm take_norm(Workspace *space, int width) {
    return (Norm){take_rows(space, width), take_rows(space, 1)};
}

static void lay_out_pass(Workspace *space, const Model *model, Purpose purpose) {
    Pass *pass = &space->pass;
    int width = model->width, vocabulary = in_whole_sides(model->vocabulary);
    pass->model = *model;
    pass->embedded = take_norm(space, width);
    pass->residual = take_rows(space, width);
    pass->logits = take_rows(space, vocabulary);
    pass->probabilities = take_rows(space, vocabulary);
    pass->layers = take(space, sizeof(Layer) * model->layers);
    Layer layer = {0};
    for (int index = 0; index < model->layers; index++) {
        if (purpose == TRAINING || index == 0) /* Without a backward pass the layers share, and stay in the cache. */
            layer = (Layer){
                .before_attention = take_norm(space, width), .before_mlp = take_norm(space, width),
                .mixed = take_rows(space, 3 * width),
                .attention = purpose == SCORING ? NULL : take_rows(space, model->heads * CONTEXT),
                .attended = take_rows(space, width), .hidden = take_rows(space, 4 * width),
            };
        if (space->start) pass->layers[index] = layer;
    }
}

/* It also weaves the weights, and gives them to the pass. */
static void lay_out_woven(Workspace *space, const Model *model) {
    Woven *woven = &space->woven;
    size_t width = model->width;
    woven->queries = take(space, sizeof(float) * width / model->heads * WOVEN);
    woven->attended = take(space, sizeof(float) * width / bundled_heads(model) * WOVEN);
    woven->kept = take_rows(space, 2 * width * model->layers);
    float **weights = take(space, sizeof(float *) * matrices(model));
    if (space->start) space->pass.model.weights = memcpy(weights, model->weights, sizeof(float *) * matrices(model));
    for (int layer = 0, index = FIRST_LAYER + ATTENTION_IN; layer < model->layers; layer++, index += PER_LAYER) {
        float *matrix = take(space, sizeof(float) * matrix_size(model, index));
        if (space->start) weave_matrix(model, model->weights[index], weights[index] = matrix);
    }
}

static void lay_out_gradient(Workspace *space, const Model *model) {
    Gradient *gradient = &space->gradient;
    int width = model->width, vocabulary = in_whole_sides(model->vocabulary);
    gradient->residual = take_rows(space, width);
    gradient->narrow = take_rows(space, width);
    gradient->wide = take_rows(space, 4 * width);
    gradient->scores = take_rows(space, CONTEXT);
    gradient->turned = take_rows(space, 4 * width > vocabulary ? 4 * width : vocabulary);
    gradient->weights = take(space, sizeof(float *) * matrices(model));
    for (int index = 0; index < matrices(model); index++) {
        /* The width is a multiple of 16, so these follow each other with no gap. */
        float *matrix = take(space, sizeof(float) * matrix_size(model, index));
        space->parameters += matrix_size(model, index);
        if (space->start) gradient->weights[index] = matrix;
    }
}

static void lay_out(Workspace *space, const Model *model, Purpose purpose) {
    space->used = space->parameters = 0;
    lay_out_pass(space, model, purpose);
    if (purpose == SCORING) lay_out_woven(space, model);
    if (purpose == TRAINING) lay_out_gradient(space, model);
}

static bool begin(Workspace *space, const Model *model, Purpose purpose) {
    *space = (Workspace){0};
    lay_out(space, model, purpose);
    void *memory;
    if (posix_memalign(&memory, 64, space->used)) return false;
    space->start = memset(memory, 0, space->used);
    lay_out(space, model, purpose);
#ifdef __x86_64__
    /* The moments of an idle weight decay into denormals, which x86 computes slowly: treat those as 0. */
    space->float_mode = _mm_getcsr();
    _mm_setcsr(space->float_mode | 0x8040);
#endif
    return true;
}

static bool end(Workspace *space) {
#ifdef __x86_64__
    _mm_setcsr(space->float_mode);
#endif
    free(space->start);
    return true;
}

/* How many of a sequence's tokens have a next one. */
static int targets(const int8_t *tokens, int length) {
    int count = 0;
    while (count + 1 < length && tokens[count + 1] >= 0) count++;
    return count;
}

/* How many first tokens, each with a next one, a sequence has in common with the one before. */
static int common(const int8_t *tokens, int length) {
    const int8_t *before = tokens - length;
    int t = 0;
    while (t + 1 < length && tokens[t] == before[t] && tokens[t + 1] >= 0 && before[t + 1] >= 0) t++;
    return t;
}

/* Write into out [count, length - 1] the loss of each token after the first. Padding's is left as it is.
 * Sorted sequences take the least time.
 */
bool EXPORTED(losses)(const Model *model, const int8_t *tokens, int count, int length, double *out) {
    Workspace space;
    if (!begin(&space, model, SCORING)) return false;
    int8_t *shared = calloc(count + 1, 1);
    Scoring scoring = {
        .pass = space.pass, .woven = space.woven, .length = length, .tokens = tokens, .shared = shared,
        .losses = out, .add_mlp = may_leave_out_units(model) ? add_sparse_mlp : add_mlp,
    };
    begin_openings(&scoring.openings, model, count);
    bool has_memory = shared && scoring.openings.table;
    if (has_memory) {
        for (int row = 1; row < count; row++) shared[row] = common(tokens + row * length, length);
        for (int row = 0; row < count; row++) {
            const int8_t *own = tokens + row * length;
            add_openings(&scoring.openings, &scoring.pass, own, shared[row], targets(own, length));
        }
        if (scoring.pass.places) keep_openings(&scoring.openings, &scoring.pass);
        for (int row = 0; row < count; row++) score(&scoring, row, targets(tokens + row * length, length));
        if (scoring.count) score_pieces(&scoring);
    }
    free(shared);
    free(scoring.openings.table);
    return end(&space) && has_memory;
}

/* Write into out [count, length - 1, vocabulary] the predictions at the places that `losses` scores. */
bool EXPORTED(predictions)(const Model *model, const int8_t *tokens, int count, int length, float *out) {
    Workspace space;
    if (!begin(&space, model, READING)) return false;
    int vocabulary = model->vocabulary;
    for (; count--; tokens += length, out += (length - 1) * vocabulary) {
        forward(&space.pass, tokens, targets(tokens, length));
        for (int t = 0; t < space.pass.places; t++)
            for (int i = 0; i < vocabulary; i++)
                out[t * vocabulary + i] = space.pass.probabilities[i * CONTEXT + t];
    }
    return end(&space);
}

/* One step on each sequence, at its own rate. The weights and `adam` change in place. */
bool EXPORTED(train)(const Model *model, const int8_t *tokens, int count, int length, const double *rates,
                     Adam *adam) {
    Workspace space;
    if (!begin(&space, model, TRAINING)) return false;
    float *gradient = space.gradient.weights[0];
    for (; count--; tokens += length, rates++) {
        forward(&space.pass, tokens, targets(tokens, length));
        backward(&space.pass, &space.gradient, tokens);
        if (adam->clip_norm) clip(gradient, space.parameters, adam->clip_norm);
        Step step = next_step(adam, *rates);
        size_t done = 0;
        for (int index = 0; index < matrices(model); done += matrix_size(model, index++))
            update(step, matrix_size(model, index), model->weights[index], gradient + done,
                   adam->first + done, adam->second + done);
    }
    return end(&space);
}
