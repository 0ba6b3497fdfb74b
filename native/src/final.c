#include "final.h"

#include <stdlib.h>
#include <string.h>

/* There is a mark for each page of the output, which is 0 unless a final piece starts there. Its high half is the
 * piece's length in pages. Its low half is 0 once the copy is done, and before that the page of the slot, from 1. */
enum { MARK_PAGE = 4 << 10, MARK_SHIFT = 16, FIRST_CAPACITY = 8 };

/* Returns how many edges are below a byte. It is odd inside a run. */
static size_t edges_below(const struct final *final, int64_t byte)
{
    size_t low = 0;
    size_t high = final->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (final->edges[middle] < byte) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static bool make_room_for_run(struct final *final)
{
    if (final->count + 2 <= final->capacity) {
        return true;
    }
    size_t capacity = final->capacity ? 2 * final->capacity : FIRST_CAPACITY;
    int64_t *edges = realloc(final->edges, capacity * sizeof *edges);
    if (!edges) {
        return false;
    }
    final->edges = edges;
    final->capacity = capacity;
    return true;
}

void final_add(struct final *final, int64_t offset, int64_t length)
{
    if (!make_room_for_run(final)) {
        final->failed = true;
        return;
    }

    /* The edges that the new run touches go. Its own stay where they are outside all runs. */
    size_t first = edges_below(final, offset);
    size_t last = edges_below(final, offset + length + 1);
    int64_t added[2];
    size_t count = 0;
    if (first % 2 == 0) {
        added[count++] = offset;
    }
    if (last % 2 == 0) {
        added[count++] = offset + length;
    }
    memmove(final->edges + first + count, final->edges + last, (final->count - last) * sizeof *added);
    memcpy(final->edges + first, added, count * sizeof *added);
    final->count = final->count - (last - first) + count;
}

void final_free(struct final *final)
{
    free(final->edges);
}

int64_t marks_size(int64_t output_size)
{
    return (output_size + MARK_PAGE - 1) / MARK_PAGE * (int64_t)sizeof(uint32_t);
}

bool final_add_marked(struct final *final, const char *marks, struct slots output, struct slots work)
{
    for (int64_t offset = 0; offset < output.size; offset += MARK_PAGE) {
        uint32_t mark = 0;
        memcpy(&mark, marks + marks_size(offset), sizeof mark);
        if (mark == 0) {
            continue;
        }
        int64_t length = min64((int64_t)(mark >> MARK_SHIFT) * MARK_PAGE, output.size - offset);
        int64_t slot = ((int64_t)(uint16_t)mark - 1) * MARK_PAGE;
        if (length == 0 || slot + length > work.size) {
            return false;
        }
        if (slot >= 0) {
            memcpy(output.memory + offset, work.memory + slot, (size_t)length);
        }
        final_add(final, offset, length);
    }
    return true;
}
