#include "ring.h"

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

enum { CACHE_LINE = 64 };
enum direction { TO_DAEMON, TO_CLIENT, DIRECTIONS };

struct header {
    /* Bytes, since the start. */
    _Alignas(CACHE_LINE) _Atomic uint64_t written;
    _Alignas(CACHE_LINE) _Atomic uint64_t read;
    /* An end sets its flag before it sleeps, and the other clears it. */
    _Alignas(CACHE_LINE) _Atomic uint64_t reader_sleeps;
    _Alignas(CACHE_LINE) _Atomic uint64_t writer_sleeps;
};

struct rings {
    struct header headers[DIRECTIONS];
    _Alignas(RING_HEADERS_SIZE) char data[DIRECTIONS][RING_CAPACITY];
};

_Static_assert(sizeof(struct rings) == RINGS_SIZE, "the layout is the protocol's");

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* The bound keeps every copy inside the ring, whatever the header says. */
static size_t unread(const struct header *header)
{
    uint64_t read = atomic_load(&header->read);
    return smaller(atomic_load(&header->written) - read, RING_CAPACITY);
}

bool rings_in_use(const struct rings *rings)
{
    return atomic_load(&rings->headers[TO_CLIENT].written) > 0;
}

size_t rings_unsent(const struct rings *rings)
{
    return unread(&rings->headers[TO_DAEMON]);
}

size_t rings_write(struct rings *rings, const char *data, size_t size)
{
    struct header *header = &rings->headers[TO_DAEMON];
    if (size > RING_CAPACITY - unread(header)) {
        atomic_store(&header->writer_sleeps, 1);
        size = smaller(size, RING_CAPACITY - unread(header));
    }

    uint64_t position = atomic_load(&header->written);
    size_t at = position % RING_CAPACITY;
    size_t first = smaller(size, RING_CAPACITY - at);
    memcpy(rings->data[TO_DAEMON] + at, data, first);
    memcpy(rings->data[TO_DAEMON], data + first, size - first);
    atomic_store(&header->written, position + size);
    return size;
}

bool rings_readable(const struct rings *rings)
{
    return unread(&rings->headers[TO_CLIENT]) > 0;
}

size_t rings_read(struct rings *rings, char *data, size_t capacity)
{
    struct header *header = &rings->headers[TO_CLIENT];
    size_t size = smaller(unread(header), capacity);
    if (size == 0) {
        return 0;
    }

    uint64_t position = atomic_load(&header->read);
    size_t at = position % RING_CAPACITY;
    size_t first = smaller(size, RING_CAPACITY - at);
    memcpy(data, rings->data[TO_CLIENT] + at, first);
    memcpy(data + first, rings->data[TO_CLIENT], size - first);
    atomic_store(&header->read, position + size);
    return size;
}

void rings_want_bell(struct rings *rings, bool wanted)
{
    atomic_store(&rings->headers[TO_CLIENT].reader_sleeps, wanted);
}

static bool claim(_Atomic uint64_t *flag)
{
    return atomic_load(flag) != 0 && atomic_exchange(flag, 0) != 0;
}

bool rings_claim_reader(struct rings *rings)
{
    return claim(&rings->headers[TO_DAEMON].reader_sleeps);
}

bool rings_claim_writer(struct rings *rings)
{
    return claim(&rings->headers[TO_CLIENT].writer_sleeps);
}
