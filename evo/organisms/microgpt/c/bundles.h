/* Attention for a piece of a sequence, where a vector holds a bundle of heads for each of a few places.
 *
 * All lanes of a vector go through the keys that its last place sees. With one head and 16 places in it, as in
 * `attend`, half of that work is on later keys or outside the piece. Each lane's sums still run as they do there.
 * `heads` counts those of a bundle: 1, 2 or 4, and a constant once these functions are inlined.
 */

typedef struct {
    int row;          /* Its sequence. */
    int column;       /* Where it starts in the pass. */
    int place, count; /* Where it starts in the sequence, and its length. */
} Piece;

typedef struct {
    float *queries;             /* [feature of a head, WOVEN], of one piece. */
    float *attended;            /* The same for the pass, by column. */
    const float *keys, *values; /* [place, feature of a head, head], of the latest sequence. */
    ptrdiff_t next;             /* From one place's keys or values to the next's. */
} Bundle;

/* One place's floats, for each of a vector's places. */
INLINE Vector spread(int heads, const float *place) {
    typedef int64_t Pairs __attribute__((vector_size(sizeof(Vector))));
    int64_t pair;
    memcpy(&pair, place, sizeof pair);
    if (heads < 4) return heads == 1 ? all(*place) : (Vector)(pair + (Pairs){0});
#if LANES == 16
    return _mm512_broadcast_f32x4(_mm_loadu_ps(place));
#elif LANES == 8
    return _mm256_set_m128(_mm_loadu_ps(place), _mm_loadu_ps(place));
#else
    return AT(place);
#endif
}

/* The scores for `rows` keys from `first`, and their largest. A lane sees those up to its own place. */
INLINE Vector compare(int heads, int size, int rows, int first, Bundle bundle, const float *query, Vector places,
                      float *out) {
    Vector sums[8] = {0}, last_seen = places - (float)first;
    const float *keys = bundle.keys + first * bundle.next;
    for (int i = 0; i < size; i++)
        for (int j = 0; j < rows; j++)
            ADD_PRODUCT(sums[j], spread(heads, keys + j * bundle.next + i * heads), AT(query + i * WOVEN));
    for (int j = 0; j < rows; j++)
        AT(out + (first + j) * LANES) = sums[j] = choose(last_seen < (float)j, all(-INFINITY), sums[j]);
    for (int half = rows / 2; half; half /= 2)
        for (int j = 0; j < half; j++) sums[j] = larger(sums[j], sums[j + half]);
    return sums[0];
}

/* `rows` features from `first` of the values, weighted by `odds` times `share`. */
INLINE void mix(int heads, int keys, int rows, int first, Bundle bundle, const float *odds, Vector share, float *out) {
    Vector sums[8] = {0};
    for (int j = 0; j < keys; j++) {
        Vector weight = AT(odds + j * LANES) * share;
        for (int i = 0; i < rows; i++)
            ADD_PRODUCT(sums[i], spread(heads, bundle.values + j * bundle.next + (first + i) * heads), weight);
    }
    for (int i = 0; i < rows; i++) AT(out + (first + i) * WOVEN) = sums[i];
}

/* It may write a few columns past the piece.
 * All vectors take a stage before any takes the next, so that the processor need not wait for a stage's last result.
 */
INLINE void attend_to_piece(int heads, int size, Bundle bundle, Piece piece) {
    enum { MOST = 4 * CONTEXT / LANES };
    _Alignas(64) float scores[MOST][CONTEXT * LANES];
    Vector tops[MOST], shares[MOST], places;
    int each = LANES / heads, vectors = (piece.count + each - 1) / each, keys[MOST];
    for (int lane = 0; lane < LANES; lane++) places[lane] = lane / heads;
    places += (float)piece.place;
    for (int v = 0; v < vectors; v++, places += (float)each) {
        const float *query = bundle.queries + v * LANES;
        Vector top = all(-INFINITY);
        int j = 0;
        keys[v] = piece.place + (v + 1 < vectors ? (v + 1) * each : piece.count);
        for (; j + 4 < keys[v]; j += 8)
            top = larger(compare(heads, size, 8, j, bundle, query, places, scores[v]), top);
        if (j < keys[v]) top = larger(compare(heads, size, 4, j, bundle, query, places, scores[v]), top);
        tops[v] = top;
    }
    for (int v = 0; v < vectors; v++) {
        Vector total = all(0);
        for (float *four = scores[v]; four < scores[v] + keys[v] * LANES; four += 4 * LANES)
            weigh(4, LANES, four, tops[v], 1 / sqrtf(size), four, &total);
        shares[v] = 1 / total;
    }
    for (int v = 0; v < vectors; v++) {
        float *out = bundle.attended + piece.column * heads + v * LANES;
        int i = 0;
        for (; i + 8 <= size; i += 8) mix(heads, keys[v], 8, i, bundle, scores[v], shares[v], out);
        for (; i + 4 <= size; i += 4) mix(heads, keys[v], 4, i, bundle, scores[v], shares[v], out);
        for (; i < size; i++) mix(heads, keys[v], 1, i, bundle, scores[v], shares[v], out);
    }
}
