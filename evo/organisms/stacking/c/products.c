/* Batches of small matrix products, for products.py. */

#ifdef __x86_64__

#include "tiles.h"

/* out = left right + bias. `out` is contiguous and apart from the others. `bias` is one row for all, or NULL. */
WIDE void multiply(const Form *given, const float *left, const float *right, const float *bias, float *out) {
    float panel[MOST_TERMS * PANEL] __attribute__((aligned(64)));
    Form form = *given;
    for (ptrdiff_t index = 0; index < form.count; index++) {
        for (ptrdiff_t column = 0; column < form.columns; column += PANEL) {
            int columns = form.columns - column < PANEL ? form.columns - column : PANEL;
            for (int j = 0; j < columns; j += LANES)
                pack(right + (column + j) * form.right.across, form.right, form.terms, columns - j, 1, panel + j);
            Part part = {left, panel, bias ? bias + column : NULL, out + column, columns};
            if (columns <= LANES) tiles(1, form, part);
            else tiles(2, form, part);
        }
        left += form.left.next, right += form.right.next, out += form.rows * form.columns;
    }
}

#endif
