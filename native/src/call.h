/* What a collective's arguments mean: the checks, and the sizes that the daemon is told. Nothing here does I/O. */
#ifndef P2PD_CALL_H
#define P2PD_CALL_H

#include "frames.h"
#include "payload.h"

/* Sizes are in bytes. Zero is none. */
struct call {
    p2pd_collective_kind kind;
    uint8_t reduction;
    int32_t root;
    char *dtype;
    int64_t element;

    /* What this rank reads and writes. It writes only the front of an output that is also its larger input. */
    struct payload input, output;
    int64_t output_size;

    int64_t size;       /* Of the tensor, or of each block if they are equal. */
    int64_t *blocks;    /* If they are not, or for an all-to-all, what is sent and then what is received. */
    int64_t own_offset; /* Where this rank's block lies in the larger of the two. */
};

/* Whether or not this succeeds, call_free must follow. */
bool call_init(struct call *call, const p2pd_call *given, int32_t rank, int32_t ranks, struct failure *failure);
void call_free(struct call *call);

bool call_reduces(const struct call *call);

/* Fills in what the ranks must agree on. */
void call_describe(const struct call *call, int32_t ranks, struct collective_frame *frame);

/* Reports whether an input and an output that overlap do so in a way that needs no copy. */
bool call_overlap_is_free(const struct call *call);

#endif
