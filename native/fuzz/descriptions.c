/* Parses a sender's description, and does with it all that a receive may do. */
#include "../src/description.h"
#include "fuzz.h"

/* A caller allocates from what p2pd_incoming says, so no tensor may be larger than its bytes. One may be smaller, since
 * the elements of a packed dtype are less than a byte. */
static void check_export(const struct description *description)
{
    size_t needed = (size_t)description_export(description, NULL, 0);
    p2pd_message *message = malloc(needed);
    require(message != NULL);
    description_export(description, message, needed);
    require(message->count == description->count);
    for (size_t i = 0; i < message->count; i++) {
        const p2pd_tensor *tensor = &message->tensors[i];
        const struct item *item = &description->items[i];
        require(tensor_size(tensor) <= item->size);
        require(bytes_equal((struct bytes){tensor->name, tensor->name_size}, item->name));
    }
    free(message);
}

/* The receiver has the tensors of one of the seeds, in another order. */
static void check_fit(const struct description *sent)
{
    static int64_t step;
    static float weight[2][3];
    const p2pd_tensor tensors[] = {
        {.data = &step, .name = "step", .dtype = "int64", .element_size = sizeof step},
        {.data = weight,
         .name = "wëight",
         .dtype = "float32",
         .element_size = 4,
         .rank = 2,
         .shape = (int64_t[]){2, 3}},
    };
    const p2pd_message message = {tensors, sent->dict ? 2 : 1, sent->dict};

    struct failure failure = {0};
    struct payload payload;
    struct writer written = {0};
    struct description own;
    require(payload_init(&payload, tensors, message.count, &failure));
    require(description_write(&written, &message, &failure));
    require(description_parse(writer_bytes(&written), &own, &failure));

    if (description_fit(sent, &own, &payload, &failure)) {
        require(sent->count == payload.count);
        for (size_t i = 0; i < sent->count; i++) {
            require(sent->items[i].size == payload.parts[i].layout.size);
        }
    } else {
        require(failure.code == P2PD_MISMATCH && failure.text != NULL);
    }
    free(failure.text);
    description_free(&own);
    writer_free(&written);
    payload_free(&payload);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct bytes bytes = {(const char *)data, size};
    int64_t length = description_length(bytes);
    require(length >= 0 && length <= MAX_DESCRIPTION);

    struct failure failure = {0};
    struct description description;
    if (description_parse(bytes, &description, &failure)) {
        check_export(&description);
        check_fit(&description);
    }
    free(failure.text);
    description_free(&description);
    return 0;
}
