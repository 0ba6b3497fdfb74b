#include "session.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "log.h"

/* A daemon that has not answered by then is frozen. */
static const double GREETING_TIMEOUT = 30;

/* This guards `current`, which holds a reference, and every count of references. It comes before libp2pd's locks. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct session *current;

static void lock_sessions(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock_sessions(void)
{
    pthread_mutex_unlock(&lock);
}

/* Handlers that were added later run first, so adding these after libp2pd's keeps the order of the locks. */
static void watch_forks(void)
{
    pthread_atfork(lock_sessions, unlock_sessions, unlock_sessions);
}

static void destroy(struct session *session)
{
    p2pd_destroy(session->client);
    free(session);
}

static struct session *create(struct failure *failure)
{
    struct session *session = calloc(1, sizeof *session);
    if (!session) {
        fail_for_memory(failure);
        return NULL;
    }
    session->client = p2pd_create();
    session->greeting = session->client ? p2pd_new(session->client) : 0;
    if (!session->greeting) {
        fail(failure, P2PD_LIMIT, "cannot make a client of the daemon: %s", strerror(errno));
        destroy(session);
        return NULL;
    }
    session->references = 1;
    /* Under `p2pd run`, a rank names the job's own daemon in this. If it is unset, the usual one is found. */
    p2pd_connect(session->client, session->greeting, getenv("P2PD_NCCL_SOCKET"), GREETING_TIMEOUT);
    return session;
}

struct session *session_acquire(struct failure *failure)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);

    lock_sessions();
    struct session *ended = current && p2pd_ended(current->client) ? current : NULL;
    if (!current || ended) {
        current = create(failure);
    }
    struct session *session = current;
    if (session) {
        session->references++;
    }
    unlock_sessions();

    session_release(ended);
    return session;
}

bool session_await_greeting(const struct session *session, struct failure *failure)
{
    p2pd_code code = p2pd_wait(session->client, session->greeting, INFINITY);
    if (code == P2PD_OK) {
        return true;
    }
    char cause[MAX_LINE];
    p2pd_text(session->client, session->greeting, cause, sizeof cause);
    return fail(failure, code, "%s", cause);
}

void session_release(struct session *session)
{
    if (!session) {
        return;
    }
    lock_sessions();
    session->references--;
    bool unused = session->references == 0;
    unlock_sessions();

    if (unused) {
        destroy(session);
    }
}

void session_retire(void)
{
    lock_sessions();
    struct session *retired = current;
    current = NULL;
    unlock_sessions();
    session_release(retired);
}
