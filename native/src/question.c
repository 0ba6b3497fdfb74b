/* Operations that the daemon answers with JSON. */

#include <stdlib.h>
#include <string.h>

#include "operation.h"

/* It stands beside the public topics. */
enum { MEETING = 0 };

struct question {
    int topic;
    char *subject; /* The node of a meeting. */
    char *request;
};

static bool post(p2pd_client *client, struct op *op)
{
    const struct question *question = op->state;
    struct writer *out = &client->transport.out;
    switch (question->topic) {
    case P2PD_STATUS:
    case P2PD_LOCAL_STATUS:
        frame_status(out, op->entry.number, question->request, question->topic == P2PD_LOCAL_STATUS);
        break;
    case P2PD_PROFILE:
        frame_profile(out, op->entry.number, question->request);
        break;
    case P2PD_STORE:
        frame_store(out, op->entry.number, question->request);
        break;
    default:
        frame_meet(out, op->entry.number, question->subject, question->request);
    }
    return true;
}

/* A new daemon's store can be asked again, since it refuses the handles of the old one. */
static bool take_stock(struct op *op)
{
    const struct question *question = op->state;
    return !op->posted || question->topic == P2PD_STORE;
}

static void dispose(void *state)
{
    struct question *question = state;
    free(question->subject);
    free(question->request);
    free(question);
}

static const struct op_kind question_kind = {.post = post, .take_stock = take_stock, .dispose = dispose};

static void ask(p2pd_client *client, p2pd_op op, int topic, const char *subject, const char *request,
                struct start *start)
{
    struct question *question = malloc(sizeof *question);
    if (question) {
        *question = (struct question){topic, strdup(subject), strdup(request)};
    }
    if (!question || !question->subject || !question->request) {
        fail_for_memory(&start->failure);
    }
    if (strlen(subject) + strlen(request) > MAX_REQUEST) {
        fail(&start->failure, P2PD_LIMIT, "the request is above 4 MiB");
    }
    start->state = question;

    client_lock(client);
    op_start(client, op, start);
    client_unlock(client);
}

void p2pd_ask(p2pd_client *client, p2pd_op op, p2pd_topic topic, const char *request, double timeout)
{
    struct start start = {.kind = &question_kind, .timeout = timeout};
    if (topic < P2PD_STATUS || topic > P2PD_LOCAL_STATUS) {
        fail(&start.failure, P2PD_INVALID, "there is no topic %d", (int)topic);
    }
    ask(client, op, (int)topic, "", or_empty(request), &start);
}

void p2pd_meet(p2pd_client *client, p2pd_op op, const char *node, const char *addresses, double timeout)
{
    struct start start = {.kind = &question_kind, .timeout = timeout};
    ask(client, op, MEETING, or_empty(node), or_empty(addresses), &start);
}
