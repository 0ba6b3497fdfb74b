#include "kept.h"

#include <stdlib.h>

static struct kept *kept_at(struct link *link)
{
    return CONTAINER_OF(link, struct kept, link);
}

struct kept *kept_new(const struct collective_frame *frame)
{
    struct kept *kept = calloc(1, sizeof *kept);
    if (!kept) {
        return NULL;
    }
    list_init(&kept->link);
    kept->number = frame->number;
    frame_collective(&kept->frame, frame);
    if (kept->frame.failed) {
        kept_free(kept);
        return NULL;
    }
    return kept;
}

void kept_free(struct kept *kept)
{
    if (kept) {
        list_remove(&kept->link);
        writer_free(&kept->frame);
        free(kept);
    }
}

void kept_add(struct link *list, struct kept *kept)
{
    struct link *next = list;
    while (next->previous != list && kept_at(next->previous)->number > kept->number) {
        next = next->previous;
    }
    list_append(next, &kept->link);
}

void kept_drop_through(struct link *list, uint64_t number)
{
    LIST_EACH (link, list) {
        if (kept_at(link)->number > number) {
            return;
        }
        kept_free(kept_at(link));
    }
}

struct kept *kept_after(const struct link *list, const struct link *link)
{
    return link->next == list ? NULL : kept_at(link->next);
}
