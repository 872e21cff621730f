/* NumPy's normal float32 numbers, sooner. For noise.py.
 *
 * NumPy draws them with Marsaglia and Tsang's ziggurat. Of 32 random bits, the low 8 choose a layer, the next
 * is the sign, and the high 23 are a place in the layer. Below the layer's limit, as nearly always, the number
 * is the place times the layer's width. Only that case is here, without a branch on the sign, which a processor
 * cannot predict. NumPy's own function decides the others, and is also asked for the widths and limits.
 */

#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { LAYERS = 256, PLACES = 1 << 23 };

/* NumPy's bitgen_t. */
typedef struct {
    void *state;
    uint64_t (*next_uint64)(void *);
    uint32_t (*next_uint32)(void *);
    double (*next_double)(void *);
    uint64_t (*next_raw)(void *);
} Bits;

typedef struct {
    float (*normal)(Bits *);
    float widths[LAYERS];
    uint32_t limits[LAYERS];
} Ziggurat;

/* Bits that begin with a chosen word. */
typedef struct {
    uint32_t first;
    int taken;
    Bits *rest;
} Chosen;

static uint32_t next_chosen(void *state) {
    Chosen *chosen = state;
    return chosen->taken++ ? chosen->rest->next_uint32(chosen->rest->state) : chosen->first;
}

static float normal_from(const Ziggurat *ziggurat, Chosen *chosen) {
    return ziggurat->normal(&(Bits){.state = chosen, .next_uint32 = next_chosen});
}

/* Fill in the widths and limits, which uses up some of `any`. A layer's limit may be 0. */
void survey(Ziggurat *ziggurat, Bits *any) {
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        uint32_t low = 0, high = PLACES;
        while (low < high) {
            Chosen middle = {(low + high) / 2 << 9 | layer, 0, any};
            normal_from(ziggurat, &middle);
            if (middle.taken == 1) low = (low + high) / 2 + 1;
            else high = (low + high) / 2;
        }
        ziggurat->limits[layer] = low;
        ziggurat->widths[layer] = normal_from(ziggurat, &(Chosen){1 << 9 | layer, 0, any});
    }
}

void fill(const Ziggurat *ziggurat, Bits *bits, float *out, size_t count) {
    for (float *end = out + count; out < end; out++) {
        uint32_t word = bits->next_uint32(bits->state), layer = word % LAYERS, place = word >> 9, raw;
        if (place < ziggurat->limits[layer]) {
            float size = (float)(int32_t)place * ziggurat->widths[layer];
            memcpy(&raw, &size, sizeof raw);
            raw ^= word >> 8 << 31;
            memcpy(out, &raw, sizeof raw);
        } else {
            *out = normal_from(ziggurat, &(Chosen){word, 0, bits});
        }
    }
}
