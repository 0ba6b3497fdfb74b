/* The client's end of the rings in shared memory that carry frames, one for each direction. Nothing here waits.
 *
 * An end that is about to sleep says so, and the other then rings its bell, which is a byte on the socket.
 * docs/socket-protocol.md has the layout. One thread at a time may write, and one may read. */
#ifndef P2PD_RING_H
#define P2PD_RING_H

#include <stdbool.h>
#include <stddef.h>

enum {
    RING_CAPACITY = 128 << 10,
    RING_HEADERS_SIZE = 4 << 10,
    RINGS_SIZE = RING_HEADERS_SIZE + 2 * RING_CAPACITY,
};

/* RINGS_SIZE bytes that begin as zeros. */
struct rings;

/* Reports whether the daemon has written anything. It writes all its frames here, or none. */
bool rings_in_use(const struct rings *rings);

/* Writes as much as there is room for, and returns how much. If that is not all, the daemon rings once it has read
 * more. */
size_t rings_write(struct rings *rings, const char *data, size_t size);
/* Returns how many bytes the daemon has yet to read. */
size_t rings_unsent(const struct rings *rings);

size_t rings_read(struct rings *rings, char *data, size_t capacity);
bool rings_readable(const struct rings *rings);

/* Sets whether the daemon rings after its next write. Look at rings_readable after asking for that, and only then
 * sleep. */
void rings_want_bell(struct rings *rings, bool wanted);

/* These report whether the daemon sleeps until there is something to read, or room to write. The caller must then ring.
 */
bool rings_claim_reader(struct rings *rings);
bool rings_claim_writer(struct rings *rings);

#endif
