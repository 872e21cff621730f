/* AdamW and gradient clipping, as torch.optim.AdamW and torch.nn.utils.clip_grad_norm_ define them. */

/* native.py has the same structure. */
typedef struct {
    double beta1, beta2, eps, weight_decay;
    double clip_norm;      /* 0 for none. */
    double steps;          /* Taken so far, also by ancestors whose moments these are. */
    float *first, *second; /* The moments of all the weights, one matrix after another. */
} Adam;

/* The one sum that runs across lanes. With 16 it keeps to 8, so as to round as AVX2 does. */
enum { SUMMED = LANES < 8 ? LANES : 8 };
typedef float Summed __attribute__((vector_size(4 * SUMMED), aligned(4), may_alias));

static void clip(float *gradient, size_t count, double limit) {
    double squares = 0;
    for (size_t start = 0; start < count; start += 1024) { /* Short runs keep a float's sum accurate. */
        Summed sum = {0};
        for (size_t i = start; i < start + 1024 && i < count; i += SUMMED)
#if LANES == 16
            sum = _mm256_fmadd_ps(*(Summed *)(gradient + i), *(Summed *)(gradient + i), sum);
#else
            ADD_PRODUCT(sum, AT(gradient + i), AT(gradient + i));
#endif
        for (int lane = 0; lane < SUMMED; lane++) squares += sum[lane];
    }
    float factor = limit / (sqrt(squares) + 1e-6);
    if (factor >= 1) return;
    for (size_t i = 0; i < count; i += LANES) AT(gradient + i) *= factor;
}

/* The constants of one step, with both corrections of bias folded into `size` and `eps`. */
typedef struct {
    float beta1, rest1, beta2, rest2, size, eps, kept;
    bool moves;
} Step;

static Step next_step(Adam *adam, double rate) {
    adam->steps++;
    double bias1 = 1 - pow(adam->beta1, adam->steps), bias2 = sqrt(1 - pow(adam->beta2, adam->steps));
    return (Step){
        .beta1 = adam->beta1, .rest1 = 1 - adam->beta1, .beta2 = adam->beta2, .rest2 = 1 - adam->beta2,
        .size = rate * bias2 / bias1, .eps = fmax(adam->eps * bias2, FLT_MIN),
        .kept = 1 - rate * adam->weight_decay, .moves = rate != 0,
    };
}

static void update(Step step, size_t count, float *weights, const float *gradient, float *first,
                   float *second) {
    for (size_t i = 0; i < count; i += LANES) {
        Vector g = AT(gradient + i);
        Vector mean = AT(first + i) = step.beta1 * AT(first + i) + step.rest1 * g;
        Vector square = AT(second + i) = step.beta2 * AT(second + i) + step.rest2 * g * g;
        if (step.moves)
            AT(weights + i) = step.kept * AT(weights + i) - step.size * mean / (root(square) + step.eps);
    }
}
