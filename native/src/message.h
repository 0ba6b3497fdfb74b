/* A caller's message, as the library keeps it. */
#ifndef P2PD_MESSAGE_H
#define P2PD_MESSAGE_H

#include "description.h"

/* Zero is none. */
struct message {
    struct payload payload;
    struct writer description;
};

/* Whether or not this succeeds, message_free must follow. */
static inline bool message_init(struct message *message, const p2pd_message *given, struct failure *failure)
{
    if (!given) {
        return fail(failure, P2PD_INVALID, "the message is NULL");
    }
    return payload_init(&message->payload, given->tensors, given->count, failure) &&
           description_write(&message->description, given, failure);
}

static inline void message_free(struct message *message)
{
    payload_free(&message->payload);
    writer_free(&message->description);
}

#endif
