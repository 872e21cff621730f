/* The floor of a native training step: the kernel's own matrix products and Adam, and nothing else.
 *
 * It is compiled with the flags of setup.py, and with VARIANT naming the kernel's widest .c file.
 */

#include VARIANT

static void linear_products(const Pass *pass, const Gradient *d, int index, int inputs, int outputs) {
    const float *matrix = pass->model.weights[index];
    float *x = pass->layers->hidden, *y = d->wide;
    int whole = (outputs + LANES - 1) / LANES * LANES, columns = whole > outputs ? outputs / LANES * LANES : whole;
    linear(pass, matrix, inputs, outputs, x, y, PLAIN);
    for (int first = 0; first < whole; first += columns) /* A ragged end takes a vector more. */
        product(inputs, first ? LANES : columns, pass->places, by_feature(x), d->turned, whole, d->weights[index], outputs, PLAIN);
    at_each_place(pass, inputs, outputs, (Strided){matrix, outputs, 1}, y, x);
}

bool floor_train(const Model *model, const int8_t *tokens, int count, int length, const double *rates, Adam *adam) {
    Workspace space;
    if (!begin(&space, model, TRAINING)) return false;
    Pass *pass = &space.pass;
    Gradient *d = &space.gradient;
    int width = model->width, size = width / model->heads, last = matrices(model) - 1;
    for (; count--; tokens += length, rates++) {
        int places = pass->places = targets(tokens, length);
        pass->span = (places + LANES - 1) / LANES * LANES;
        for (int index = FIRST_LAYER; index < last; index += PER_LAYER) {
            linear_products(pass, d, index + ATTENTION_IN, width, 3 * width);
            linear_products(pass, d, index + ATTENTION_OUT, width, width);
            linear_products(pass, d, index + MLP_IN, width, 4 * width);
            linear_products(pass, d, index + MLP_OUT, 4 * width, width);
            for (int head = 0; head < model->heads; head++) {
                for (int times = 0; times < 2; times++) /* The scores and their gradient. */
                    at_each_place(pass, places, size, by_place(pass->layers->mixed), d->narrow, d->scores);
                for (int times = 0; times < 4; times++) /* What is attended, and the gradients of its inputs. */
                    at_each_place(pass, size, places, by_feature(pass->layers->mixed), d->scores, d->narrow);
            }
        }
        linear_products(pass, d, last, width, model->vocabulary);
        Step step = next_step(adam, *rates);
        size_t done = 0;
        for (int index = 0; index <= last; done += matrix_size(model, index++))
            update(step, matrix_size(model, index), model->weights[index], d->weights[0] + done, adam->first + done, adam->second + done);
    }
    return end(&space);
}
