/* What a sender says of its tensors, so that the receiver can check its own or make some. Daemons do not read it.
 * docs/socket-protocol.md has the format. Nothing here does I/O. */
#ifndef P2PD_DESCRIPTION_H
#define P2PD_DESCRIPTION_H

#include "failure.h"
#include "payload.h"

enum {
    /* A longer description goes in front of the payload, and the frame has only a stand-in. */
    MAX_SHORT_DESCRIPTION = 64 << 10,
    MAX_DESCRIPTION = 1 << 30,
    STAND_IN_SIZE = 1 + sizeof(int64_t),
};

struct item {
    struct bytes name, kind, dtype;
    struct sizes shape;
    int64_t size;
};

/* Its items point into the bytes that were parsed. */
struct description {
    bool dict;
    struct item *items;
    size_t count;
    int64_t size; /* Of all the tensors. */
};

/* Describes a message whose tensors payload_init has accepted. */
bool description_write(struct writer *out, const p2pd_message *message, struct failure *failure);

/* Writes the stand-in for a long description. */
void description_stand_in(char stand_in[STAND_IN_SIZE], int64_t length);

/* Returns the length of the description that a stand-in is for, or 0 if this is none. */
int64_t description_length(struct bytes stand_in);

/* Whether or not this succeeds, description_free must follow. */
bool description_parse(struct bytes bytes, struct description *description, struct failure *failure);
void description_free(struct description *description);

/* Puts a receiver's payload in the sender's order, or says how their tensors differ. */
bool description_fit(const struct description *sent, const struct description *own, struct payload *payload,
                     struct failure *failure);

/* Does the work of p2pd_incoming. */
int64_t description_export(const struct description *description, void *buffer, size_t capacity);

#endif
