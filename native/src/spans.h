/* The shared memory in which the daemon finds a client's spans. internal/spanbuf is its twin in Go, and says how it
 * works. It is made for the first span, and stays until the client is destroyed, so that anyone may read its horizon.
 */
#ifndef P2PD_SPANS_H
#define P2PD_SPANS_H

#include <stdatomic.h>

#include "p2pd.h"
#include "wire.h"

enum { MAX_SPAN_NAME = 128 };

struct spans {
    /* NULL until the first span. It is read without the client's lock. */
    _Atomic(const volatile int64_t *) horizon;
    struct region *buffer; /* NULL also if there was no memory for one. */
    char program[MAX_SPAN_NAME + 1];
};

/* Passes the buffer, if there is one, to a daemon that has just welcomed the client. */
void spans_share(p2pd_client *client);

/* Turns spans off, for a daemon that has gone. */
void spans_silence(p2pd_client *client);

/* Lets go of the memory in a forked child, whose parent is still using it. */
void spans_abandon(p2pd_client *client);

#endif
