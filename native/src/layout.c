#include "layout.h"

#include <stdlib.h>
#include <string.h>

#include "copy.h"
#include "wire.h"

/* A transposed matrix is copied in squares of this many runs a side, whose cache lines are then used whole. */
enum { TILE = 32 };

/* A tensor of this size would only push everything else out of the cache. */
enum { UNCACHED_SIZE = 16 << 20 };

/* It keeps sums of sizes, and of distances within a tensor, from overflowing. */
static const int64_t MAX_EXTENT = INT64_C(1) << 56U;

static bool multiply(int64_t a, int64_t b, int64_t *product)
{
    return !__builtin_mul_overflow(a, b, product) && *product <= MAX_EXTENT && *product >= -MAX_EXTENT;
}

int64_t tensor_size(const p2pd_tensor *tensor)
{
    if (tensor->element_size < 0 || tensor->rank < 0 || (tensor->rank > 0 && !tensor->shape)) {
        return -1;
    }
    bool empty = tensor->element_size == 0;
    for (int64_t i = 0; i < tensor->rank; i++) {
        if (tensor->shape[i] < 0) {
            return -1;
        }
        empty = empty || tensor->shape[i] == 0;
    }
    if (empty) {
        return 0;
    }

    int64_t size = tensor->element_size;
    for (int64_t i = 0; i < tensor->rank; i++) {
        int64_t reach = 0;
        int64_t stride = tensor->strides ? tensor->strides[i] : 0;
        if (!multiply(size, tensor->shape[i], &size) || !multiply(stride, tensor->shape[i] - 1, &reach)) {
            return -1;
        }
    }
    return size <= MAX_EXTENT ? size : -1;
}

struct layout layout_of(const p2pd_tensor *tensor, struct axis *axes)
{
    struct layout layout = {.size = tensor_size(tensor), .run = tensor->element_size, .axes = axes};
    if (layout.size == 0 || !tensor->strides) {
        layout.run = layout.size;
        return layout;
    }
    for (int64_t i = tensor->rank - 1; i >= 0; i--) {
        struct axis axis = {tensor->shape[i], tensor->strides[i]};
        struct axis *inner = layout.count ? &axes[layout.count - 1] : NULL;
        if (axis.length == 1) {
            continue;
        }
        if (!inner && axis.stride == layout.run) {
            layout.run *= axis.length;
        } else if (inner && axis.stride == inner->stride * inner->length) {
            inner->length *= axis.length;
        } else {
            axes[layout.count++] = axis;
        }
    }
    return layout;
}

int64_t layout_locate(const struct layout *layout, int64_t offset)
{
    int64_t index = offset / layout->run;
    int64_t distance = offset % layout->run;
    for (size_t i = 0; i < layout->count; i++) {
        distance += index % layout->axes[i].length * layout->axes[i].stride;
        index /= layout->axes[i].length;
    }
    return distance;
}

void layout_bounds(const struct layout *layout, int64_t *low, int64_t *high)
{
    *low = 0;
    *high = layout->run;
    for (size_t i = 0; i < layout->count; i++) {
        int64_t reach = (layout->axes[i].length - 1) * layout->axes[i].stride;
        *(reach < 0 ? low : high) += reach;
    }
}

bool layout_equal(const struct layout *a, const struct layout *b)
{
    if (a->run != b->run || a->count != b->count) {
        return false;
    }
    return a->count == 0 || memcmp(a->axes, b->axes, a->count * sizeof *a->axes) == 0;
}

__attribute__((always_inline)) static inline void copy_each(char *to, int64_t to_stride, const char *from,
                                                            int64_t from_stride, int64_t count, size_t run)
{
    for (int64_t i = 0; i < count; i++) {
        memcpy(to + i * to_stride, from + i * from_stride, run);
    }
}

/* With a constant size, the compiler turns each memcpy into one load and one store. */
static void copy_runs(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t count, int64_t run)
{
    switch (run) {
    case sizeof(uint8_t):
        copy_each(to, to_stride, from, from_stride, count, sizeof(uint8_t));
        break;
    case sizeof(uint16_t):
        copy_each(to, to_stride, from, from_stride, count, sizeof(uint16_t));
        break;
    case sizeof(uint32_t):
        copy_each(to, to_stride, from, from_stride, count, sizeof(uint32_t));
        break;
    case sizeof(uint64_t):
        copy_each(to, to_stride, from, from_stride, count, sizeof(uint64_t));
        break;
    default:
        copy_each(to, to_stride, from, from_stride, count, (size_t)run);
    }
}

/* Runs that follow each other in flat memory, and lie along the two fastest axes in the tensor. */
struct block {
    int64_t run;
    struct axis columns, rows;
};

/* Returns the largest block that begins at an offset and has at most `length` bytes. */
static struct block block_at(const struct layout *layout, int64_t offset, int64_t length)
{
    int64_t skew = offset % layout->run;
    if (skew > 0 || length < layout->run) {
        return (struct block){min64(layout->run - skew, length), {1, 0}, {1, 0}};
    }

    struct axis columns = layout->axes[0];
    int64_t index = offset / layout->run;
    int64_t runs = length / layout->run;
    struct block block = {layout->run, columns, {1, 0}};
    block.columns.length = min64(columns.length - index % columns.length, runs);

    if (block.columns.length == columns.length && layout->count > 1) {
        struct axis rows = layout->axes[1];
        int64_t rows_left = rows.length - index / columns.length % rows.length;
        block.rows = (struct axis){min64(min64(rows_left, runs / columns.length), TILE), rows.stride};
    }
    return block;
}

static void copy_block(struct block block, char *strided, char *flat, bool to_flat)
{
    bool transposed = block.rows.length > 1 && llabs(block.rows.stride) < llabs(block.columns.stride);
    int64_t width = transposed ? TILE : block.columns.length;

    for (int64_t column = 0; column < block.columns.length; column += width) {
        int64_t count = min64(width, block.columns.length - column);
        for (int64_t row = 0; row < block.rows.length; row++) {
            char *apart = strided + row * block.rows.stride + column * block.columns.stride;
            char *adjacent = flat + (row * block.columns.length + column) * block.run;
            if (to_flat) {
                copy_runs(adjacent, block.run, apart, block.columns.stride, count, block.run);
            } else {
                copy_runs(apart, block.columns.stride, adjacent, block.run, count, block.run);
            }
        }
    }
}

void layout_copy(const struct layout *layout, char *first, int64_t offset, int64_t length, char *flat, bool to_flat)
{
    if (layout->count == 0) {
        bool uncached = !to_flat && layout->size >= UNCACHED_SIZE;
        copy_bytes(to_flat ? flat : first + offset, to_flat ? first + offset : flat, (size_t)length, uncached);
        return;
    }
    for (int64_t done = 0; done < length;) {
        struct block block = block_at(layout, offset + done, length - done);
        copy_block(block, first + layout_locate(layout, offset + done), flat + done, to_flat);
        done += block.run * block.columns.length * block.rows.length;
    }
}
