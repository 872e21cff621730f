/* Arithmetic on vectors of LANES floats, in the vector extensions of GCC and Clang.
 *
 * Every sum runs in an order that the source fixes, and comparisons are written so that NaN passes through.
 */

#define INLINE static inline __attribute__((always_inline))

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

/* The vector that starts at a float, to read or to assign. */
#define AT(pointer) (*(Vector *)(pointer))

INLINE Vector all(float value) { return value - (Vector){0}; }

INLINE Vector choose(Mask mask, Vector yes, Vector no) {
    return (Vector)((mask & (Mask)yes) | (~mask & (Mask)no));
}

INLINE Vector zero_where(Mask mask, Vector x) { return (Vector)(~mask & (Mask)x); }

/* If either is NaN, the result is b. */
INLINE Vector larger(Vector a, Vector b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

/* sum += a b, rounded once. GCC 14 would round a loop's only sum twice at 8 lanes, and once at 16. */
#if LANES == 4
#define ADD_PRODUCT(sum, a, b) ((sum) += (a) * (b))
#elif LANES == 8
#define ADD_PRODUCT(sum, a, b) ((sum) = _mm256_fmadd_ps(a, b, sum))
#else
#define ADD_PRODUCT(sum, a, b) ((sum) = _mm512_fmadd_ps(a, b, sum))
#endif

INLINE Vector root(Vector x) {
#if LANES == 16
    return _mm512_sqrt_ps(x);
#elif LANES == 8
    return _mm256_sqrt_ps(x);
#else
    for (int lane = 0; lane < LANES; lane++) x[lane] = sqrtf(x[lane]);
    return x;
#endif
}

/* e^x for each x <= 0, as 2^(n + 1) times half of e^r, with |r| <= ln(2)/2. There the Taylor series to r^7 is as exact
 * as a float. Each step waits for the last, so up to 4 vectors take their steps in turn.
 */
INLINE void exponentiate(int count, Vector *x) {
    static const float factors[] = {.5f / 120, .5f / 24, .5f / 6, .25f, .5f, .5f};
    /* Adding it rounds to n, and leaves the exponent of 2^(n + 1) in the low bits. It is even, so ties go to even. */
    const float rounder = 0x1.8p23f + 128;
    Vector r[4], series[4], power[4];
    for (int i = 0; i < count; i++) {
        Vector shifted = x[i] * 1.44269504f + rounder, n = shifted - rounder;
        r[i] = x[i] - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts; the first product is exact. */
        series[i] = r[i] * (.5f / 5040) + .5f / 720;
        power[i] = (Vector)((Bits)shifted << 23);
    }
    for (int step = 0; step < 6; step++)
        for (int i = 0; i < count; i++) series[i] = series[i] * r[i] + factors[step];
    for (int i = 0; i < count; i++) x[i] = zero_where(x[i] < -87.f, series[i] * power[i]);
}

/* A matrix read one float at a time, with the steps to its next row and its next column. */
typedef struct {
    const float *start;
    ptrdiff_t down, across;
} Strided;

/* A product replaces what is there, is added to it, or replaces it after a ReLU. */
typedef enum { PLAIN, ADDED, RECTIFIED } Result;

/* The sums of a tile stay in registers. `rows` and `vectors` are constants once this is inlined. */
INLINE void tile(int rows, int vectors, int terms, Strided a, const float *b, ptrdiff_t b_row, float *c,
                 ptrdiff_t c_row, Result result) {
    Vector sums[8][3];
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < vectors; j++) sums[i][j] = result == ADDED ? AT(c + i * c_row + j * LANES) : all(0);
    for (int k = 0; k < terms; k++, a.start += a.across, b += b_row)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < vectors; j++)
                ADD_PRODUCT(sums[i][j], all(a.start[i * a.down]), AT(b + j * LANES));
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < vectors; j++)
            AT(c + i * c_row + j * LANES) = result == RECTIFIED ? larger(all(0), sums[i][j]) : sums[i][j];
}

INLINE void strip(int rows, int vectors, int terms, Strided a, const float *b, ptrdiff_t b_row, float *c,
                  ptrdiff_t c_row, Result result) {
    bool has_room = LANES == 16 || vectors == 1; /* AVX-512 has 32 registers. */
    for (; has_room && rows >= 8; rows -= 8, a.start += 8 * a.down, c += 8 * c_row)
        tile(8, vectors, terms, a, b, b_row, c, c_row, result);
    /* Twelve sums, with the operands, fill AVX2's sixteen registers. Eight rows split better as 4 + 4. */
    for (; vectors == 2 && rows >= 6 && rows != 8; rows -= 6, a.start += 6 * a.down, c += 6 * c_row)
        tile(6, vectors, terms, a, b, b_row, c, c_row, result);
    for (; rows >= 4; rows -= 4, a.start += 4 * a.down, c += 4 * c_row)
        tile(4, vectors, terms, a, b, b_row, c, c_row, result);
    if (rows == 3) tile(3, vectors, terms, a, b, b_row, c, c_row, result);
    if (rows == 2) tile(2, vectors, terms, a, b, b_row, c, c_row, result);
    if (rows == 1) tile(1, vectors, terms, a, b, b_row, c, c_row, result);
}

/* c [rows, columns] = a [rows, terms] b [terms, columns]. LANES divides `columns`. */
static void product(int rows, int columns, int terms, Strided a, const float *b, ptrdiff_t b_row, float *c,
                    ptrdiff_t c_row, Result result) {
    for (int left = columns / LANES, vectors; left; left -= vectors) {
        vectors = left == 4 ? 2 : left < 3 ? left : 3; /* A strip of one vector cannot keep the core busy. */
        if (vectors == 3) strip(rows, 3, terms, a, b, b_row, c, c_row, result);
        if (vectors == 2) strip(rows, 2, terms, a, b, b_row, c, c_row, result);
        if (vectors == 1) strip(rows, 1, terms, a, b, b_row, c, c_row, result);
        b += vectors * LANES, c += vectors * LANES;
    }
}

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(sizeof(a))))){__VA_ARGS__})
#endif

#if LANES == 16
typedef Vector Side;
#define DEAL(a, b, k) SHUFFLE(a, b, FOUR(k), FOUR(k + 2), FOUR(k + 4), FOUR(k + 6))
#else /* AVX2 is slow at dealing whole vectors. */
typedef Quad Side;
#define DEAL(a, b, k) SHUFFLE(a, b, FOUR(k))
#endif
enum { SIDE = sizeof(Side) / sizeof(float) };
#define FOUR(k) k, k + SIDE, k + 1, k + 1 + SIDE

/* Transpose a matrix of so many `rows`, whose floats lie one after another in `count` sides.
 * Each round interleaves its first and its second half.
 */
INLINE void turn(int count, int rows, Side *sides) {
    for (int round = 1; round < rows; round *= 2) {
        Side dealt[SIDE];
        for (int k = 0; k < count / 2; k++) {
            dealt[2 * k] = DEAL(sides[k], sides[k + count / 2], 0);
            dealt[2 * k + 1] = DEAL(sides[k], sides[k + count / 2], SIDE / 2);
        }
        for (int k = 0; k < count; k++) sides[k] = dealt[k];
    }
}

INLINE int in_whole_sides(int count) { return (count + SIDE - 1) / SIDE * SIDE; }

/* to [columns, rows] from `from` [rows, columns]. Both need room for their lengths in whole sides. */
static void transpose(int rows, int columns, const float *from, ptrdiff_t from_row, float *to,
                      ptrdiff_t to_row) {
    for (int j = 0; j < columns; j += SIDE)
        for (int i = 0; i < rows; i += SIDE) {
            Side square[SIDE];
            for (int k = 0; k < SIDE; k++) square[k] = *(const Side *)(from + (i + k) * from_row + j);
            turn(SIDE, SIDE, square);
            for (int k = 0; k < SIDE; k++) *(Side *)(to + (j + k) * to_row + i) = square[k];
        }
}
