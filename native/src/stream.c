#include "stream.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "clock.h"
#include "frames.h"
#include "region.h"
#include "ring.h"

enum {
    /* One read can take any inline frame. */
    READ_SIZE = 64 << 10,
    /* How much of a buffer survives a burst. */
    KEPT_CAPACITY = 256 << 10,
    /* The hello has a lifeline and the rings. */
    MAX_FILES = 2,
};

/* A descriptor, and the position in `out` of the frame that it goes with. */
struct file {
    struct link link;
    size_t at;
    int descriptor;
    bool owned;
};

void stream_open(struct stream *stream, int socket)
{
    *stream = (struct stream){.socket = socket, .broken = socket < 0};
    list_init(&stream->files);
}

static struct rings *rings_of(const struct stream *stream)
{
    return stream->shared ? (struct rings *)(void *)stream->shared->memory : NULL;
}

/* Returns the rings if the daemon has taken them up, which it shows by writing its welcome there. */
static struct rings *used_rings(const struct stream *stream)
{
    struct rings *rings = rings_of(stream);
    return rings && rings_in_use(rings) ? rings : NULL;
}

static void drop_file(struct file *file)
{
    list_remove(&file->link);
    if (file->owned) {
        close(file->descriptor);
    }
    free(file);
}

static void drop_backlog(struct stream *stream)
{
    LIST_EACH (link, &stream->files) {
        drop_file(CONTAINER_OF(link, struct file, link));
    }
    stream->sent = 0;
    stream->out.size = 0;
}

void stream_close(struct stream *stream)
{
    drop_backlog(stream);
    writer_free(&stream->out);
    writer_free(&stream->in);
    region_destroy(stream->shared);
    if (stream->socket >= 0) {
        close(stream->socket);
    }
    stream_open(stream, -1);
}

static bool queue_file(struct stream *stream, int descriptor, bool owned)
{
    struct file *file = malloc(sizeof *file);
    if (!file) {
        return false;
    }
    *file = (struct file){.at = stream->out.size, .descriptor = descriptor, .owned = owned};
    list_init(&file->link);
    list_append(&stream->files, &file->link);
    return true;
}

bool stream_attach(struct stream *stream, int file)
{
    int duplicate = fcntl(file, F_DUPFD_CLOEXEC, 0);
    if (duplicate >= 0 && !queue_file(stream, duplicate, true)) {
        close(duplicate);
        return false;
    }
    return duplicate >= 0;
}

bool stream_attach_lasting(struct stream *stream, int file)
{
    return queue_file(stream, file, false);
}

bool stream_offer_rings(struct stream *stream)
{
    struct region *shared = region_create(USE_TENSORS, RINGS_SIZE, RINGS_SIZE);
    stream->shared = shared;
    if (!shared || !stream_attach(stream, shared->file)) {
        return false;
    }
    close(shared->file); /* The next daemon gets new rings. */
    shared->file = -1;
    rings_want_bell(rings_of(stream), true);
    return true;
}

static struct file *first_file(const struct stream *stream)
{
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot see that drop_file has unlinked what it freed
    return list_empty(&stream->files) ? NULL : CONTAINER_OF(stream->files.next, struct file, link);
}

/* What one write may take: up to the next frame that has descriptors, and those that go with its own first frame. */
struct batch {
    struct iovec bytes;
    int files[MAX_FILES];
    size_t file_count;
};

static struct batch next_batch(const struct stream *stream)
{
    struct batch batch = {.bytes = {stream->out.data + stream->sent, stream->out.size - stream->sent}};
    LIST_EACH (link, &stream->files) {
        const struct file *file = CONTAINER_OF(link, struct file, link);
        if (file->at > stream->sent || batch.file_count == MAX_FILES) {
            batch.bytes.iov_len = file->at - stream->sent;
            break;
        }
        batch.files[batch.file_count++] = file->descriptor;
    }
    return batch;
}

/* Returns how many bytes the socket has taken. The descriptors go with the first. */
static size_t send_batch(struct stream *stream, struct batch batch)
{
    union {
        struct cmsghdr alignment;
        char space[CMSG_SPACE(sizeof batch.files)];
    } control;
    memset(&control, 0, sizeof control);
    struct msghdr message = {.msg_iov = &batch.bytes, .msg_iovlen = 1};
    if (batch.file_count > 0) {
        size_t size = batch.file_count * sizeof *batch.files;
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(size);
        struct cmsghdr *header = CMSG_FIRSTHDR(&message);
        header->cmsg_level = SOL_SOCKET;
        header->cmsg_type = SCM_RIGHTS;
        header->cmsg_len = CMSG_LEN(size);
        memcpy(CMSG_DATA(header), batch.files, size);
    }

    ssize_t written = sendmsg(stream->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (written > 0) {
        for (size_t i = 0; i < batch.file_count; i++) {
            drop_file(first_file(stream));
        }
        return (size_t)written;
    }
    stream->socket_full = errno == EAGAIN || errno == EINTR;
    if (!stream->socket_full) {
        stream_hang_up(stream); /* Whatever the cause, the daemon must see an end, or it would wait for the rest. */
    }
    return 0;
}

/* Returns false if the daemon has gone. A socket that is full has bells enough. */
static bool ring_daemon(const struct stream *stream)
{
    return send(stream->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) > 0 || errno == EAGAIN;
}

/* Returns how many bytes the ring has taken. Descriptors go ahead of them, with a bell. */
static size_t write_batch(struct stream *stream, struct rings *rings, struct batch batch)
{
    struct iovec bytes = batch.bytes;
    char bell = 0;
    batch.bytes = (struct iovec){&bell, 1};
    if (batch.file_count > 0 && send_batch(stream, batch) == 0) {
        return 0;
    }

    size_t written = rings_write(rings, bytes.iov_base, bytes.iov_len);
    bool gone = rings_claim_reader(rings) && !ring_daemon(stream);
    /* A write counts as having failed only if the daemon has seen none of it. Otherwise reading finds the end. */
    if (gone && rings_unsent(rings) >= written) {
        stream_hang_up(stream);
    }
    return written;
}

/* Moves the backlog to the front of its buffer, once that costs less than writing the rest did. */
static void compact(struct stream *stream)
{
    size_t backlog = stream->out.size - stream->sent;
    if (backlog > stream->sent) {
        return;
    }
    memmove(stream->out.data, stream->out.data + stream->sent, backlog);
    LIST_EACH (link, &stream->files) {
        CONTAINER_OF(link, struct file, link)->at -= stream->sent;
    }
    stream->out.size = backlog;
    stream->sent = 0;
    if (backlog == 0 && stream->out.capacity > KEPT_CAPACITY) {
        writer_free(&stream->out);
    }
}

void stream_flush(struct stream *stream)
{
    stream->socket_full = false;
    if (!stream_has_backlog(stream)) {
        return;
    }
    struct rings *rings = used_rings(stream);
    while (!stream->broken && stream->sent < stream->out.size) {
        struct batch batch = next_batch(stream);
        size_t written = rings ? write_batch(stream, rings, batch) : send_batch(stream, batch);
        if (written == 0) {
            break;
        }
        stream->sent += written;
    }
    if (stream->broken) {
        drop_backlog(stream);
    } else {
        compact(stream);
    }
}

bool stream_has_backlog(const struct stream *stream)
{
    return stream->sent < stream->out.size && !stream->out.failed;
}

void stream_hang_up(struct stream *stream)
{
    stream->broken = true;
    shutdown(stream->socket, SHUT_WR);
}

void stream_interrupt(struct stream *stream)
{
    stream->broken = true;
    shutdown(stream->socket, SHUT_RDWR);
}

bool stream_prepare(struct stream *stream)
{
    struct writer *in = &stream->in;
    if (stream->taken > 0) {
        in->size -= stream->taken;
        memmove(in->data, in->data + stream->taken, in->size);
        stream->taken = 0;
    }
    if (in->size == 0 && in->capacity > KEPT_CAPACITY) {
        writer_free(in);
    }
    return writer_reserve(in, READ_SIZE);
}

static bool read_ring(struct stream *stream, struct rings *rings)
{
    struct writer *in = &stream->in;
    size_t count = rings_read(rings, in->data + in->size, READ_SIZE);
    in->size += count;
    if (count > 0 && rings_claim_writer(rings)) {
        ring_daemon(stream);
    }
    return count > 0;
}

/* The socket comes first. Once it has had a bell or its end, all that the daemon wrote before is in the ring. */
enum arrival stream_read(struct stream *stream)
{
    struct writer *in = &stream->in;
    ssize_t count = recv(stream->socket, in->data + in->size, READ_SIZE, MSG_DONTWAIT);
    bool ended = count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);

    struct rings *rings = used_rings(stream);
    if (rings && read_ring(stream, rings)) {
        return SOMETHING;
    }
    if (!rings && count > 0) {
        in->size += (size_t)count;
        return SOMETHING;
    }
    return ended ? END : NOTHING;
}

bool stream_rest(struct stream *stream)
{
    struct rings *rings = rings_of(stream);
    if (!rings) {
        return true;
    }
    rings_want_bell(rings, true);
    return !rings_readable(rings);
}

enum arrival stream_spin(struct stream *stream, double until)
{
    struct rings *rings = used_rings(stream);
    if (!rings) {
        return NOTHING;
    }
    rings_want_bell(rings, false);
    while (!rings_readable(rings) && clock_now() < until) {
        sched_yield();
    }
    return read_ring(stream, rings) ? SOMETHING : NOTHING;
}

enum arrival stream_sleep(struct stream *stream, int bell, double until)
{
    if (!stream_rest(stream)) {
        return stream_read(stream);
    }

    struct pollfd watched[] = {{.fd = stream->socket, .events = POLLIN}, {.fd = bell, .events = POLLIN}};
    struct timespec timeout = timespec_of(until - clock_now());
    ppoll(watched, 2, &timeout, NULL);
    if (watched[1].revents) {
        eventfd_t count = 0;
        eventfd_read(bell, &count);
    }
    return watched[0].revents ? stream_read(stream) : NOTHING;
}

bool stream_has_news(const struct stream *stream)
{
    struct pollfd watched = {.fd = stream->socket, .events = POLLIN};
    struct rings *rings = rings_of(stream);
    return (rings && rings_readable(rings)) || poll(&watched, 1, 0) > 0;
}

static size_t next_length(const struct stream *stream)
{
    uint32_t length = 0;
    memcpy(&length, stream->in.data + stream->taken, sizeof length);
    return length;
}

bool stream_has_frame(const struct stream *stream, size_t max_length)
{
    size_t unread = stream->in.size - stream->taken;
    if (unread < LENGTH_SIZE) {
        return false;
    }
    return next_length(stream) > max_length || next_length(stream) <= unread - LENGTH_SIZE;
}

struct bytes stream_next(struct stream *stream, size_t max_length)
{
    size_t length = next_length(stream);
    struct bytes frame = {stream->in.data + stream->taken + LENGTH_SIZE, length > max_length ? 0 : length};
    stream->taken += LENGTH_SIZE + frame.size;
    return frame;
}
