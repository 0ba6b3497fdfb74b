#include "client.h"

#include <errno.h>
#include <stdlib.h>

#include "clock.h"
#include "operation.h"

static pthread_mutex_t clients_lock = PTHREAD_MUTEX_INITIALIZER;
static struct link clients = {&clients, &clients}; // NOLINT(misc-static-initialization-cycle): the empty list

static p2pd_client *client_at(struct link *link)
{
    return CONTAINER_OF(link, p2pd_client, link);
}

void client_lock(p2pd_client *client)
{
    pthread_mutex_lock(&client->lock);
}

void client_unlock(p2pd_client *client)
{
    progress_flush(client);
    pthread_mutex_unlock(&client->lock);
}

void client_sleep(p2pd_client *client, pthread_cond_t *condition, double until)
{
    progress_flush(client);
    struct timespec deadline = timespec_of(until);
    pthread_cond_timedwait(condition, &client->lock, &deadline);
}

static void init_conditions(p2pd_client *client)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&client->event_came, &monotonic);
    pthread_cond_init(&client->progress.changed, &monotonic);
    pthread_cond_init(&client->cuda.changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
}

static void free_client(p2pd_client *client)
{
    op_forget_all(client);
    free(client->connection.cause);
    region_destroy(client->spans.buffer);
    pthread_cond_destroy(&client->event_came);
    pthread_cond_destroy(&client->progress.changed);
    pthread_cond_destroy(&client->cuda.changed);
    pthread_mutex_destroy(&client->lock);
    free(client);
}

p2pd_client *p2pd_create(void)
{
    p2pd_client *client = calloc(1, sizeof *client);
    if (!client) {
        return NULL;
    }
    pthread_mutex_init(&client->lock, NULL);
    init_conditions(client);
    list_init(&client->link);
    list_init(&client->running);
    list_init(&client->group_list);
    list_init(&client->events);
    list_init(&client->cuda.gated);
    list_init(&client->cuda.landing);
    list_init(&client->connection.closers);
    transport_open(&client->transport, -1);
    memory_init(&client->memory, &client->transport);

    /* Under this lock, no fork gets descriptors that its child would not know to close. */
    pthread_mutex_lock(&clients_lock);
    int cause = progress_start(client);
    if (cause == 0) {
        list_append(&clients, &client->link);
    }
    pthread_mutex_unlock(&clients_lock);

    if (cause != 0) {
        free_client(client);
        errno = cause;
        return NULL;
    }
    return client;
}

void p2pd_destroy(p2pd_client *client)
{
    if (!client) {
        return;
    }
    p2pd_close(client, 0);
    progress_join(client);
    cuda_join(client);

    pthread_mutex_lock(&clients_lock);
    list_remove(&client->link);
    pthread_mutex_unlock(&clients_lock);
    free_client(client);
}

void *p2pd_alloc(size_t size)
{
    if (size == 0 || size > INT64_MAX) {
        errno = size ? EFBIG : EINVAL;
        return NULL;
    }
    struct region *region = region_create(USE_TENSORS, (int64_t)size, (int64_t)size);
    if (region && !registry_add(region)) {
        region_destroy(region);
        errno = ENOMEM;
        return NULL;
    }
    return region ? region->memory : NULL;
}

void p2pd_free(void *memory)
{
    struct region *region = registry_remove(memory);
    if (!region) {
        return;
    }
    pthread_mutex_lock(&clients_lock);
    LIST_EACH (link, &clients) {
        client_lock(client_at(link));
        memory_unshare(&client_at(link)->memory, region);
        client_unlock(client_at(link));
    }
    pthread_mutex_unlock(&clients_lock);
    region_destroy(region);
}

/* With every lock held, a child gets no state that another thread was changing. */
static void before_fork(void)
{
    pthread_mutex_lock(&clients_lock);
    LIST_EACH (link, &clients) {
        client_lock(client_at(link));
    }
    registry_lock();
}

static void in_parent(void)
{
    registry_unlock();
    LIST_EACH (link, &clients) {
        pthread_mutex_unlock(&client_at(link)->lock);
    }
    pthread_mutex_unlock(&clients_lock);
}

/* The other threads are gone. The child lets go of its copies of everything, and says nothing to the daemon. */
static void in_child(void)
{
    registry_unlock();
    LIST_EACH (link, &clients) {
        p2pd_client *client = client_at(link);
        init_conditions(client);
        progress_abandon(client);
        client->cuda.has_thread = false;
        spans_abandon(client);
        connection_abandon(client);
        pthread_mutex_unlock(&client->lock);
    }
    pthread_mutex_unlock(&clients_lock);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(before_fork, in_parent, in_child);
}
