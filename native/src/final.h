/* Which pieces of a reduction in place are final. Those have replaced their input, so the next daemon must know.
 * internal/proto/final.go is the twin of this. Nothing here does I/O. */
#ifndef P2PD_FINAL_H
#define P2PD_FINAL_H

#include "memory.h"

/* A set of bytes, as the start and the end of each run of them, in order. Zero is an empty one. */
struct final {
    int64_t *edges;
    size_t count, capacity;
    bool failed; /* Memory has run out, so some are missing. */
};

void final_add(struct final *final, int64_t offset, int64_t length);
void final_free(struct final *final);

/* The daemon notes the pieces that it writes itself in marks of this size, which must start as zeros. */
int64_t marks_size(int64_t output_size);

/* Adds the pieces that a daemon which has gone had marked, and finishes its copies of them from the work area.
 * Returns false if a mark is malformed. */
bool final_add_marked(struct final *final, const char *marks, struct slots output, struct slots work);

#endif
