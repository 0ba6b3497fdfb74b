#include "call.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_DTYPE = 4 << 10 };

/* It keeps the sum of the blocks over all ranks from overflowing. */
static const int64_t MAX_BLOCK = INT64_C(1) << 48U;

/* Sets of reductions. */
enum {
    LINEAR = 1U << P2PD_SUM | 1U << P2PD_AVG,
    ORDERED = LINEAR | 1U << P2PD_PROD | 1U << P2PD_MIN | 1U << P2PD_MAX,
    BITWISE = ORDERED | 1U << P2PD_BAND | 1U << P2PD_BOR | 1U << P2PD_BXOR,
    LOGICAL = BITWISE ^ 1U << P2PD_AVG,
};

static const struct reducible {
    const char *dtype;
    int64_t element;
    unsigned reductions;
} REDUCIBLE[] = {
    {"float32", 4, ORDERED},  {"bfloat16", 2, ORDERED}, {"float16", 2, ORDERED},    {"float64", 8, ORDERED},
    {"int8", 1, BITWISE},     {"int16", 2, BITWISE},    {"int32", 4, BITWISE},      {"int64", 8, BITWISE},
    {"uint8", 1, BITWISE},    {"uint16", 2, BITWISE},   {"uint32", 4, BITWISE},     {"uint64", 8, BITWISE},
    {"complex32", 4, LINEAR}, {"complex64", 8, LINEAR}, {"complex128", 16, LINEAR}, {"bool", 1, LOGICAL},
};

static bool reduces(p2pd_collective_kind kind)
{
    return kind == P2PD_ALL_REDUCE || kind == P2PD_REDUCE || kind == P2PD_REDUCE_SCATTER;
}

static bool gathers(p2pd_collective_kind kind)
{
    return kind == P2PD_ALL_GATHER || kind == P2PD_GATHER;
}

static bool has_root(p2pd_collective_kind kind)
{
    return kind == P2PD_REDUCE || kind == P2PD_BROADCAST || kind == P2PD_GATHER || kind == P2PD_SCATTER;
}

static bool reads(const struct call *call, int32_t rank)
{
    bool only_at_root = call->kind == P2PD_BROADCAST || call->kind == P2PD_SCATTER;
    return call->kind != P2PD_BARRIER && (rank == call->root || !only_at_root);
}

static bool writes(const struct call *call, int32_t rank)
{
    if (call->kind == P2PD_BROADCAST) {
        return rank != call->root;
    }
    bool only_at_root = call->kind == P2PD_REDUCE || call->kind == P2PD_GATHER;
    return call->kind != P2PD_BARRIER && (rank == call->root || !only_at_root);
}

/* The first tensor of either side sets the dtype. */
static bool take_side(struct call *call, struct payload *side, const p2pd_tensor *tensors, size_t count,
                      struct failure *failure)
{
    if (count == 0) {
        return fail(failure, P2PD_INVALID, "this rank needs %s", side == &call->input ? "an input" : "an output");
    }
    if (!payload_init(side, tensors, count, failure)) {
        return false;
    }
    if (!call->dtype) {
        call->dtype = strdup(tensors[0].dtype);
        call->element = max64(tensors[0].element_size, 1);
    }
    if (!call->dtype) {
        return fail_for_memory(failure);
    }
    for (size_t i = 0; i < count; i++) {
        if (strcmp(tensors[i].dtype, call->dtype) != 0 || max64(tensors[i].element_size, 1) != call->element) {
            return fail(failure, P2PD_INVALID, "the tensors are of both %s and %s, or differ in their element size",
                        call->dtype, tensors[i].dtype);
        }
    }
    return strlen(call->dtype) <= MAX_DTYPE || fail(failure, P2PD_INVALID, "the dtype's name is above 4 KiB");
}

static bool take_reduction(struct call *call, p2pd_reduction reduction, struct failure *failure)
{
    for (size_t i = 0; i < sizeof REDUCIBLE / sizeof *REDUCIBLE; i++) {
        const struct reducible *known = &REDUCIBLE[i];
        if (known->element == call->element && strcmp(known->dtype, or_empty(call->dtype)) == 0) {
            bool sensible = reduction >= P2PD_SUM && reduction <= P2PD_BXOR && (known->reductions >> reduction & 1U);
            call->reduction = (uint8_t)reduction;
            return sensible ||
                   fail(failure, P2PD_INVALID, "reduction %d makes no sense for %s", (int)reduction, known->dtype);
        }
    }
    return fail(failure, P2PD_INVALID, "tensors of %s cannot be reduced", or_empty(call->dtype));
}

/* Turns counts into sizes, or with NULL divides a whole equally. Returns the sum, or -1. */
static int64_t measure(const struct call *call, const int64_t *counts, int64_t whole, int32_t ranks, int64_t *sizes,
                       struct failure *failure)
{
    int64_t elements = whole / call->element;
    if (!counts && elements % ranks != 0) {
        fail(failure, P2PD_INVALID, "%lld elements do not divide among %d ranks: give counts", (long long)elements,
             ranks);
        return -1;
    }
    int64_t sum = 0;
    for (int32_t rank = 0; rank < ranks; rank++) {
        int64_t count = counts ? counts[rank] : elements / ranks;
        if (count < 0 || count > MAX_BLOCK / call->element) {
            fail(failure, P2PD_INVALID, "the count for rank %d is impossible", rank);
            return -1;
        }
        sizes[rank] = count * call->element;
        sum += sizes[rank];
    }
    return sum;
}

/* A side that this rank does not use has no tensors, and fits anything. */
static bool expect(const struct call *call, int64_t input_size, int64_t output_size, struct failure *failure)
{
    if (call->input.count > 0 && call->input.size != input_size) {
        return fail(failure, P2PD_INVALID, "the input has %lld elements, not %lld",
                    (long long)(call->input.size / call->element), (long long)(input_size / call->element));
    }
    if (call->output.count > 0 && call->output_size != output_size) {
        return fail(failure, P2PD_INVALID, "the output has %lld elements, not %lld",
                    (long long)(call->output_size / call->element), (long long)(output_size / call->element));
    }
    return true;
}

/* One side is a block for each rank, and the other is this rank's. */
static bool take_blocks(struct call *call, const int64_t *counts, int32_t rank, int32_t ranks, struct failure *failure)
{
    int64_t whole = call->input.size;
    if (call->kind != P2PD_REDUCE_SCATTER) {
        whole = (gathers(call->kind) ? call->input.size : call->output.size) * ranks;
    }
    int64_t sum = measure(call, counts, whole, ranks, call->blocks, failure);
    if (sum < 0) {
        return false;
    }

    int64_t own = call->blocks[rank];
    bool equal = true;
    for (int32_t other = 0; other < ranks; other++) {
        equal = equal && call->blocks[other] == own;
        call->own_offset += other < rank ? call->blocks[other] : 0;
    }
    if (equal) {
        call->size = own;
        free(call->blocks);
        call->blocks = NULL;
    }
    if (call->kind == P2PD_REDUCE_SCATTER && payload_equal(&call->input, &call->output)) {
        call->output_size = min64(own, call->output_size);
    }
    return gathers(call->kind) ? expect(call, own, sum, failure) : expect(call, sum, own, failure);
}

static bool take_sizes(struct call *call, const p2pd_call *given, int32_t rank, int32_t ranks, struct failure *failure)
{
    bool blocked = gathers(call->kind) || call->kind == P2PD_REDUCE_SCATTER || call->kind == P2PD_SCATTER;
    if (!blocked && call->kind != P2PD_ALL_TO_ALL) {
        call->size = call->input.count > 0 ? call->input.size : call->output.size;
        return expect(call, call->size, call->size, failure);
    }

    call->blocks = calloc(2 * (size_t)ranks, sizeof *call->blocks);
    if (!call->blocks) {
        return fail_for_memory(failure);
    }
    if (blocked) {
        return take_blocks(call, given->counts, rank, ranks, failure);
    }
    int64_t sent = measure(call, given->counts, call->input.size, ranks, call->blocks, failure);
    int64_t received = measure(call, given->receive_counts, call->output.size, ranks, call->blocks + ranks, failure);
    return sent >= 0 && received >= 0 && expect(call, sent, received, failure);
}

bool call_init(struct call *call, const p2pd_call *given, int32_t rank, int32_t ranks, struct failure *failure)
{
    if (!given || given->kind < P2PD_BARRIER || given->kind > P2PD_ALL_TO_ALL) {
        return fail(failure, P2PD_INVALID, "the call is NULL, or of no known kind");
    }
    *call = (struct call){.kind = given->kind, .root = has_root(given->kind) ? given->root : 0, .element = 1};
    if (call->root < 0 || call->root >= ranks) {
        return fail(failure, P2PD_INVALID, "the group has ranks 0 to %d, and not %d", ranks - 1, call->root);
    }
    if (reads(call, rank) && !take_side(call, &call->input, given->input, given->inputs, failure)) {
        return false;
    }
    if (writes(call, rank) && !take_side(call, &call->output, given->output, given->outputs, failure)) {
        return false;
    }
    call->output_size = call->output.size;
    if (reduces(call->kind) && !take_reduction(call, given->reduction, failure)) {
        return false;
    }
    return take_sizes(call, given, rank, ranks, failure);
}

void call_free(struct call *call)
{
    payload_free(&call->input);
    payload_free(&call->output);
    free(call->dtype);
    free(call->blocks);
}

bool call_reduces(const struct call *call)
{
    return reduces(call->kind);
}

void call_describe(const struct call *call, int32_t ranks, struct collective_frame *frame)
{
    frame->kind = (uint8_t)call->kind;
    frame->reduction = call->reduction;
    frame->root = call->root;
    frame->element = call->element;
    frame->size = call->size;
    frame->dtype = bytes_of(call->kind == P2PD_BARRIER ? "uint8" : call->dtype);
    if (call->kind == P2PD_ALL_TO_ALL) {
        frame->sends = (struct sizes){call->blocks, (size_t)ranks};
        frame->receives = (struct sizes){call->blocks + ranks, (size_t)ranks};
    } else if (call->blocks) {
        frame->blocks = (struct sizes){call->blocks, (size_t)ranks};
    }
}

/* The daemon reads a range before it writes its own result there. So the smaller may be this rank's block of the
 * larger. */
bool call_overlap_is_free(const struct call *call)
{
    if (call->kind == P2PD_ALL_TO_ALL) {
        return false;
    }
    if (payload_equal(&call->input, &call->output)) {
        return call->own_offset == 0;
    }
    uintptr_t input = (uintptr_t)payload_address(&call->input);
    uintptr_t output = (uintptr_t)payload_address(&call->output);
    uintptr_t shift = gathers(call->kind) ? input - output : output - input;
    return input && output && shift == (uintptr_t)call->own_offset;
}
