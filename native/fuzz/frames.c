/* Parses a frame from the daemon, without its length. One that is accepted must be whole, and safe to act on. */
#include "../src/frames.h"

#include "fuzz.h"
#include "p2pd.h"

static void require_within(struct bytes frame, const void *data, size_t size)
{
    size_t offset = (uintptr_t)data - (uintptr_t)frame.data;
    require(size == 0 || (offset <= frame.size && size <= frame.size - offset));
}

static void check_bytes(struct bytes frame, struct bytes field)
{
    require_within(frame, field.data, field.size);
}

static void check_fields(struct bytes frame, struct reply *reply)
{
    switch (reply->kind) {
    case WELCOME:
        check_bytes(frame, reply->welcome.node);
        require(reply->welcome.regions >= 0);
        break;
    case FATAL:
        check_bytes(frame, reply->fatal);
        break;
    case DONE:
        check_bytes(frame, reply->done.text);
        require(reply->done.code <= P2PD_FAILED);
        break;
    case MATCHED:
        check_bytes(frame, reply->matched.description);
        check_bytes(frame, reply->matched.data);
        require(reply->matched.source >= 0 && reply->matched.size >= 0);
        require(reply->matched.floor <= reply->matched.sequence && reply->matched.sequence < MAX_SEQUENCE);
        require(reply->matched.how != MATCH_INLINE || reply->matched.data.size == (size_t)reply->matched.size);
        break;
    case JOINED:
        for (size_t i = 0; i < 2 * reply->joined.count; i++) {
            check_bytes(frame, get_bytes(&reply->joined.nodes));
        }
        require(reader_finished(&reply->joined.nodes));
        break;
    case STAGE:
        for (size_t i = 0; i < reply->stage.count; i++) {
            get_range(&reply->stage.ranges);
        }
        require(reader_finished(&reply->stage.ranges));
        require(reply->stage.ticket >= 0 && reply->stage.ticket <= INT64_MAX - (int64_t)reply->stage.count);
        break;
    case RESULT:
        check_bytes(frame, reply->result.data);
        break;
    case GONE:
        check_bytes(frame, reply->gone.cause);
        require(reply->gone.rank >= OWN_RANK);
        break;
    case SAVE:
        check_bytes(frame, reply->save);
        break;
    case MET:
        check_bytes(frame, reply->met.peer);
        check_bytes(frame, reply->met.record);
        require(reply->met.size >= MIN_STREAM_RING && reply->met.size <= MAX_STREAM_RING);
        require(MAX_STREAM_RING % reply->met.size == 0);
        break;
    case ARRIVED:
    case PULL:
    case PARTING:
    case REWIND:
        break;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct bytes frame = {(const char *)data, size};
    struct reply reply;
    if (frame_parse(frame, &reply)) {
        check_fields(frame, &reply);
    }
    return 0;
}
