/* One call of the portable kernel, with its memory read from stdin and written back to stdout. */

#include <stdio.h>

#include "portable.c"

static void *parts[1024];
static size_t sizes[1024], used;

static void *next(size_t bytes) {
    void *part = parts[used] = malloc(bytes);
    if (fread(part, 1, sizes[used++] = bytes, stdin) != bytes) exit(2);
    return part;
}

int main(int arguments, char **argument) {
    float *weights[256];
    int32_t *head = next(6 * sizeof(int32_t));
    Model model = {head[0], head[1], head[2], head[3], weights};
    size_t count = head[4], length = head[5], places = count * (length - 1), parameters = 0;
    for (int index = 0; index < matrices(&model); parameters += matrix_size(&model, index++))
        weights[index] = next(sizeof(float) * matrix_size(&model, index));
    int8_t *tokens = next(count * length);
    if (!strcmp(argument[1], "losses"))
        portable_losses(&model, tokens, count, length, next(sizeof(double) * places));
    else if (!strcmp(argument[1], "predictions"))
        portable_predictions(&model, tokens, count, length, next(sizeof(float) * places * model.vocabulary));
    else {
        double *rates = next(sizeof(double) * count), *given = next(sizeof(double) * 6);
        Adam adam = {given[0], given[1], given[2], given[3], given[4], given[5]};
        adam.first = next(sizeof(float) * parameters);
        adam.second = next(sizeof(float) * parameters);
        portable_train(&model, tokens, count, length, rates, &adam);
        given[5] = adam.steps;
    }
    for (size_t index = 0; index < used; index++) fwrite(parts[index], 1, sizes[index], stdout);
}
