/* avx2.c for runs of version 0.1, which left it to the compiler which products to fuse with their sums. */

#define COMPILER_FUSES
#define EXPORTED(name) avx2_unpinned_##name
#include "avx2.c"
