/* The small collectives that have succeeded on a rank, and may not have on every other. A daemon that is killed can
 * take a rank's input with it, so each is kept as the frame that posts it again. Nothing here does I/O. */
#ifndef P2PD_KEPT_H
#define P2PD_KEPT_H

#include "frames.h"
#include "list.h"

struct kept {
    struct link link;
    uint64_t number;
    struct writer frame;
};

/* Returns NULL if memory has run out. */
struct kept *kept_new(const struct collective_frame *frame);
/* NULL is ignored. */
void kept_free(struct kept *kept);

/* Puts one into a list that is in the order of their numbers. */
void kept_add(struct link *list, struct kept *kept);
void kept_drop_through(struct link *list, uint64_t number);

/* Returns the one that follows a link, which may be the list's head, or NULL. */
struct kept *kept_after(const struct link *list, const struct link *link);

#endif
