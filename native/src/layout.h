/* Where the elements of one tensor lie, and copies between them and flat memory. */
#ifndef P2PD_LAYOUT_H
#define P2PD_LAYOUT_H

#include "p2pd.h"

/* Every axis has a length of 2 or more, so no size that fits in 63 bits has more. */
enum { MAX_AXES = 63 };

struct axis {
    int64_t length, stride;
};

/* A tensor as equal runs of adjacent bytes. The axes go from the fastest to the slowest, and say where each run lies.
 * A dense tensor has none. */
struct layout {
    int64_t size, run;
    size_t count;
    struct axis *axes;
};

/* Returns the bytes in a tensor, or -1 if its shape or its strides are impossible. */
int64_t tensor_size(const p2pd_tensor *tensor);

/* Lays out a tensor that is possible, with as few axes as will do. `axes` has room for its rank, or for MAX_AXES. */
struct layout layout_of(const p2pd_tensor *tensor, struct axis *axes);

/* Returns how far from the first element a byte of the row-major order lies. */
int64_t layout_locate(const struct layout *layout, int64_t offset);

/* Gives how far from the first element the lowest byte lies, and the one after the highest. */
void layout_bounds(const struct layout *layout, int64_t *low, int64_t *high);

bool layout_equal(const struct layout *a, const struct layout *b);

/* Copies a range of the row-major order to or from flat memory. It may begin and end inside an element. */
void layout_copy(const struct layout *layout, char *first, int64_t offset, int64_t length, char *flat, bool to_flat);

#endif
