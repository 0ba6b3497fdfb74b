/* The way to the daemon, as frames. Nothing here waits, but stream_spin and stream_sleep.
 *
 * The hello goes over the socket, and so does a refusal. All other frames go through rings in shared memory, and the
 * socket then carries only descriptors, and bells that wake an end which sleeps.
 *
 * The client's lock guards writing. Only the leader reads, and it needs the lock only where that is said. */
#ifndef P2PD_STREAM_H
#define P2PD_STREAM_H

#include "list.h"
#include "wire.h"

struct stream {
    int socket;            /* Or -1. */
    struct region *shared; /* The memory of the rings, or NULL. */

    struct writer out; /* Frames are appended here, and stream_flush writes them. */
    size_t sent;       /* How much of that has gone. */
    struct link files; /* The descriptors that go with frames that have not. */
    bool socket_full;  /* The backlog waits for room in the socket. A ring's room is announced by a bell. */
    bool broken;       /* A write has found that the daemon has gone. Reading finds out why. */

    struct writer in;
    size_t taken; /* How much of that has been returned as frames. */
};

enum arrival { NOTHING, SOMETHING, END };

/* Takes a connected socket over, or with -1 makes a stream that has none. */
void stream_open(struct stream *stream, int socket);
void stream_close(struct stream *stream);

/* Passes a duplicate of a descriptor with the next frame. Returns false, with errno set, if it cannot. */
bool stream_attach(struct stream *stream, int file);

/* Passes one that stays open for good. Closing a duplicate would drop this process's locks on its file. */
bool stream_attach_lasting(struct stream *stream, int file);

/* Makes the rings, and passes them with the next frame. Returns false, with errno set, if it cannot. */
bool stream_offer_rings(struct stream *stream);

/* Writes what there is room for. */
void stream_flush(struct stream *stream);
bool stream_has_backlog(const struct stream *stream);

/* Tells the daemon that nothing more will be written. */
void stream_hang_up(struct stream *stream);

/* Makes reading find the end, once it has had what has come. */
void stream_interrupt(struct stream *stream);

/* Makes room for the rest of the next frame, under the lock. Returns false if memory has run out. */
bool stream_prepare(struct stream *stream);

/* Reads what has come. */
enum arrival stream_read(struct stream *stream);

/* Both read as soon as something comes, and give up at a time. The first yields the processor meanwhile, and needs no
 * system call to read. The second sleeps, and also wakes when the bell, an eventfd, is rung. */
enum arrival stream_spin(struct stream *stream, double until);
enum arrival stream_sleep(struct stream *stream, int bell, double until);

/* The leader calls this as it stops reading. From then on, whatever comes makes the socket readable. Returns false if
 * something has come already that may not. */
bool stream_rest(struct stream *stream);

/* Reports whether reading would find something. Any thread may ask, under the lock. */
bool stream_has_news(const struct stream *stream);

/* Reports whether stream_next would return something. */
bool stream_has_frame(const struct stream *stream, size_t max_length);

/* Returns the next frame that has been read, from its kind on. It is valid until stream_prepare. If its length is above
 * the maximum, it is empty, which no frame is. */
struct bytes stream_next(struct stream *stream, size_t max_length);

#endif
