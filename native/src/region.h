/* Memory that daemons can map: a sealed memfd. This process allocates its pages, so that they count against it. */
#ifndef P2PD_REGION_H
#define P2PD_REGION_H

#include "frames.h"

struct region {
    uint64_t number; /* No other region of the process has it. */
    enum use use;
    int file;
    char *memory;
    int64_t size;
    int64_t allocated; /* From the front. */
    bool detached;     /* It is private now. The registry's lock guards this. */
};

/* Returns a region with so many bytes allocated, or NULL with errno set. */
struct region *region_create(enum use use, int64_t size, int64_t allocated);
void region_destroy(struct region *region);

/* Allocates the region up to an offset. Returns false, with errno set, if it cannot. */
bool region_grow(struct region *region, int64_t through);

/* The registry has the regions from p2pd_alloc. Its lock is the last to be taken. */
bool registry_add(struct region *region);
/* Takes out the region that begins at an address, and returns it or NULL. */
struct region *registry_remove(const void *memory);
/* Returns the region that holds these bytes, or NULL. */
struct region *registry_find(const char *data, int64_t size);
/* Puts a private copy at the same address, out of reach of a daemon that may still be using the region. */
void registry_detach(struct region *region);

/* These hold the lock across a fork. */
void registry_lock(void);
void registry_unlock(void);

#endif
