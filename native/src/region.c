#include "region.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Old headers lack these. */
enum {
    MEMFD_CLOEXEC_AND_SEALING = 3,
    ADD_SEALS = 1033,
    SEAL_SEALS_AND_SIZE = 7,
    POPULATE_WRITE = 23,
};

/* A signal undoes the whole of one allocation, so with a profiler's timer a large one would never end. */
enum { ALLOCATION_STEP = 1 << 20 };

static atomic_uint_fast64_t last_number;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *registry; /* A tree of regions, by address. */

static bool map(struct region *region)
{
    region->file = (int)syscall(SYS_memfd_create, "p2pd", MEMFD_CLOEXEC_AND_SEALING);
    if (region->file < 0 || ftruncate(region->file, region->size) != 0) {
        return false;
    }
    if (fcntl(region->file, ADD_SEALS, SEAL_SEALS_AND_SIZE) != 0) {
        return false;
    }
    void *memory = mmap(NULL, (size_t)region->size, PROT_READ | PROT_WRITE, MAP_SHARED, region->file, 0);
    region->memory = memory == MAP_FAILED ? NULL : memory;
    return region->memory != NULL;
}

struct region *region_create(enum use use, int64_t size, int64_t allocated)
{
    /* Allocating a memfd never fails for its size: it runs until the kernel kills something. */
    if (size / sysconf(_SC_PAGESIZE) > sysconf(_SC_PHYS_PAGES)) {
        errno = EFBIG;
        return NULL;
    }
    struct region *region = malloc(sizeof *region);
    if (!region) {
        return NULL;
    }
    *region = (struct region){.number = atomic_fetch_add(&last_number, 1) + 1, .use = use, .file = -1, .size = size};
    if (!map(region) || !region_grow(region, allocated)) {
        int cause = errno;
        region_destroy(region);
        errno = cause;
        return NULL;
    }
    return region;
}

void region_destroy(struct region *region)
{
    if (!region) {
        return;
    }
    if (region->memory) {
        munmap(region->memory, (size_t)region->size);
    }
    if (region->file >= 0) {
        close(region->file);
    }
    free(region);
}

bool region_grow(struct region *region, int64_t through)
{
    while (region->allocated < through) {
        int64_t length = min64(through - region->allocated, ALLOCATION_STEP);
        if (fallocate(region->file, 0, region->allocated, length) == 0) {
            /* Before Linux 5.14 this fails, and the pages fault one by one. */
            madvise(region->memory + region->allocated, (size_t)length, POPULATE_WRITE);
            region->allocated += length;
        } else if (errno != EINTR) {
            return false;
        }
    }
    return true;
}

/* Regions that overlap compare as equal, so any byte finds its region. */
static int by_address(const void *a, const void *b)
{
    const struct region *left = a;
    const struct region *right = b;
    if ((uintptr_t)left->memory + (uintptr_t)left->size <= (uintptr_t)right->memory) {
        return -1;
    }
    return (uintptr_t)right->memory + (uintptr_t)right->size <= (uintptr_t)left->memory;
}

static struct region *holding(const void *address)
{
    struct region key = {.memory = (char *)address, .size = 1};
    struct region **node = tfind(&key, &registry, by_address);
    return node ? *node : NULL;
}

void registry_lock(void)
{
    pthread_mutex_lock(&lock);
}

void registry_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

bool registry_add(struct region *region)
{
    registry_lock();
    bool added = tsearch(region, &registry, by_address) != NULL;
    registry_unlock();
    return added;
}

struct region *registry_remove(const void *memory)
{
    registry_lock();
    struct region *region = holding(memory);
    if (region && region->memory == memory) {
        tdelete(region, &registry, by_address);
    } else {
        region = NULL;
    }
    registry_unlock();
    return region;
}

struct region *registry_find(const char *data, int64_t size)
{
    registry_lock();
    struct region *region = holding(data);
    if (region && (region->detached || size > region->size - (data - region->memory))) {
        region = NULL;
    }
    registry_unlock();
    return region;
}

void registry_detach(struct region *region)
{
    size_t size = (size_t)region->size;
    registry_lock();
    if (!region->detached) {
        region->detached = true;
        void *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (copy != MAP_FAILED) {
            memcpy(copy, region->memory, size);
            mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, region->memory);
        }
    }
    registry_unlock();
}
