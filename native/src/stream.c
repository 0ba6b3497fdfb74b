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

enum {
    /* One read can take any inline frame. */
    READ_SIZE = 64 << 10,
    /* How much of a buffer survives a burst. */
    KEPT_CAPACITY = 256 << 10,
};

/* A descriptor, and the position in `out` of the frame that it goes with. */
struct file {
    struct link link;
    size_t at;
    int descriptor;
};

void stream_open(struct stream *stream, int socket)
{
    *stream = (struct stream){.socket = socket, .broken = socket < 0};
    list_init(&stream->files);
}

static void drop_file(struct file *file)
{
    list_remove(&file->link);
    close(file->descriptor);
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
    if (stream->socket >= 0) {
        close(stream->socket);
    }
    stream_open(stream, -1);
}

bool stream_attach(struct stream *stream, int file)
{
    struct file *queued = malloc(sizeof *queued);
    if (!queued) {
        return false;
    }
    queued->at = stream->out.size;
    queued->descriptor = fcntl(file, F_DUPFD_CLOEXEC, 0);
    if (queued->descriptor < 0) {
        free(queued);
        return false;
    }
    list_init(&queued->link);
    list_append(&stream->files, &queued->link);
    return true;
}

static ssize_t send_with_file(int socket, struct iovec bytes, int file)
{
    union {
        struct cmsghdr alignment;
        char space[CMSG_SPACE(sizeof file)];
    } control;
    memset(&control, 0, sizeof control);
    struct msghdr message = {
        .msg_iov = &bytes, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control.space};

    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof file);
    memcpy(CMSG_DATA(header), &file, sizeof file);
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static struct file *file_after(const struct stream *stream, const struct link *link)
{
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot see that drop_file has unlinked what it freed
    return link->next == &stream->files ? NULL : CONTAINER_OF(link->next, struct file, link);
}

/* Writes up to the next frame that has a descriptor. */
static ssize_t write_some(struct stream *stream)
{
    struct file *first = file_after(stream, &stream->files);
    bool passes = first && first->at == stream->sent;
    struct file *next = passes ? file_after(stream, &first->link) : first;
    struct iovec bytes = {stream->out.data + stream->sent, (next ? next->at : stream->out.size) - stream->sent};
    if (!passes) {
        return send(stream->socket, bytes.iov_base, bytes.iov_len, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
    ssize_t written = send_with_file(stream->socket, bytes, first->descriptor);
    if (written > 0) {
        drop_file(first);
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
    if (!stream_has_backlog(stream)) {
        return;
    }
    while (!stream->broken && stream->sent < stream->out.size) {
        ssize_t written = write_some(stream);
        if (written >= 0) {
            stream->sent += (size_t)written;
        } else if (errno == EAGAIN) {
            break;
        } else if (errno != EINTR) {
            /* Whatever the cause, the daemon must see an end, or it would wait for the rest. */
            stream_hang_up(stream);
        }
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

enum arrival stream_read(struct stream *stream)
{
    struct writer *in = &stream->in;
    ssize_t count = recv(stream->socket, in->data + in->size, READ_SIZE, MSG_DONTWAIT);
    if (count > 0) {
        in->size += (size_t)count;
        return SOMETHING;
    }
    return count < 0 && (errno == EAGAIN || errno == EINTR) ? NOTHING : END;
}

enum arrival stream_await(struct stream *stream, int bell, double spin_until, double until)
{
    enum arrival arrival = stream_read(stream);
    while (arrival == NOTHING && clock_now() < earlier(spin_until, until)) {
        sched_yield();
        arrival = stream_read(stream);
    }
    if (arrival != NOTHING) {
        return arrival;
    }

    struct pollfd watched[] = {{.fd = stream->socket, .events = POLLIN}, {.fd = bell, .events = POLLIN}};
    struct timespec timeout = timespec_of(until - clock_now());
    ppoll(watched, 2, &timeout, NULL);
    if (watched[1].revents) {
        eventfd_t rings = 0;
        eventfd_read(bell, &rings);
    }
    return watched[0].revents ? stream_read(stream) : NOTHING;
}

bool stream_has_news(const struct stream *stream)
{
    struct pollfd watched = {.fd = stream->socket, .events = POLLIN};
    return poll(&watched, 1, 0) > 0;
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
