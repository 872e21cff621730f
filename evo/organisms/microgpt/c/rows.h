/* Between a pass's columns and rows that each hold one place's features. */

/* Copy between `columns` [width, CONTEXT] and the columns' rows. */
INLINE void exchange(bool into_rows, const Pass *pass, float *const *rows, float *columns) {
    for (int t = 0, width = pass->model.width; t < pass->span; t += SIDE)
        for (int i = 0; i < width; i += SIDE) {
#define IN_ROWS(k) (*(Side *)(rows[t + k] + i))
#define IN_COLUMNS(k) (*(Side *)(columns + (i + k) * CONTEXT + t))
            Side square[SIDE];
            for (int k = 0; k < SIDE; k++) square[k] = into_rows ? IN_COLUMNS(k) : IN_ROWS(k);
            turn(SIDE, SIDE, square);
            for (int k = 0; k < SIDE; k++) *(into_rows ? &IN_ROWS(k) : &IN_COLUMNS(k)) = square[k];
        }
}
