#include <stdlib.h>
#include <string.h>

#include "data.h"
#include "ranks.h"

/* Rank r's input is the multiples of r + 1. A block of the result is then those of a factor, from some block on. */
struct block {
    int32_t factor, from;
};

struct example {
    p2pd_collective_kind kind;
    int64_t input_blocks[2];
    struct block results[2][2]; /* For each rank. A factor of 0 ends the list. */
};

/* The root is rank 1. */
static const struct example examples[] = {
    {P2PD_BARRIER, {0, 0}, {{{0}}, {{0}}}},
    {P2PD_ALL_REDUCE, {1, 1}, {{{3, 0}}, {{3, 0}}}},
    {P2PD_REDUCE, {1, 1}, {{{0}}, {{3, 0}}}},
    {P2PD_REDUCE_SCATTER, {2, 2}, {{{3, 0}}, {{3, 1}}}},
    {P2PD_BROADCAST, {0, 1}, {{{2, 0}}, {{0}}}},
    {P2PD_ALL_GATHER, {1, 1}, {{{1, 0}, {2, 0}}, {{1, 0}, {2, 0}}}},
    {P2PD_GATHER, {1, 1}, {{{0}}, {{1, 0}, {2, 0}}}},
    {P2PD_SCATTER, {0, 2}, {{{2, 0}}, {{2, 1}}}},
    {P2PD_ALL_TO_ALL, {2, 2}, {{{1, 0}, {2, 0}}, {{1, 1}, {2, 1}}}},
};

static int64_t output_blocks(const struct example *example, int rank)
{
    return (example->results[rank][0].factor != 0) + (example->results[rank][1].factor != 0);
}

/* Cuts a row into two tensors at a random place, and returns how many tensors that side has. */
static size_t cut(uint64_t *seed, int32_t *data, int64_t count, int64_t counts[2], p2pd_tensor tensors[2])
{
    counts[0] = below(seed, count + 1);
    counts[1] = count - counts[0];
    tensors[0] = integers_at(data, &counts[0]);
    tensors[1] = integers_at(data + counts[0], &counts[1]);
    return count == 0 ? 0 : 2;
}

/* The output begins `shift` elements behind the input, in the same array. */
static void check_example(const struct rank ranks[2], const struct example *example, int64_t block, int64_t shift)
{
    uint64_t seed = (uint64_t)(block + shift);
    int32_t *data[2];
    struct op ops[2];
    for (int r = 0; r < 2; r++) {
        data[r] = multiples(r + 1, shift + (2 * block));
        int64_t counts[2][2];
        p2pd_tensor tensors[2][2];
        p2pd_call call = {.kind = example->kind, .reduction = P2PD_SUM, .root = 1};
        call.input = tensors[0];
        call.inputs = cut(&seed, data[r], example->input_blocks[r] * block, counts[0], tensors[0]);
        call.output = tensors[1];
        call.outputs = cut(&seed, data[r] + shift, output_blocks(example, r) * block, counts[1], tensors[1]);
        ops[r] = start_call(&ranks[r], call);
    }

    for (int r = 0; r < 2; r++) {
        EXPECT(ops[r], P2PD_OK);
        int64_t count = output_blocks(example, r) * block;
        for (int64_t i = 0; i < count; i++) {
            struct block result = example->results[r][i / block];
            if (data[r][shift + i] != result.factor * ((result.from * block) + (i % block) + 1)) {
                FAIL("kind %d, blocks of %lld, shift %lld: rank %d has a wrong element %lld", example->kind,
                     (long long)block, (long long)shift, r, (long long)i);
            }
        }
        free(data[r]);
    }
}

TEST(every_collective_takes_several_tensors_that_overlap_in_any_way)
{
    struct pair pair = open_pair(NULL);
    const int64_t blocks[] = {5, (40 * KIB) + 1};
    for (size_t e = 0; e < LENGTH(examples); e++) {
        for (size_t b = 0; b < LENGTH(blocks); b++) {
            const int64_t shifts[] = {0, 1, blocks[b], 2 * blocks[b]};
            for (size_t s = 0; s < LENGTH(shifts); s++) {
                check_example(pair.ranks, &examples[e], blocks[b], shifts[s]);
            }
        }
    }
    close_pair(&pair);
}

TEST(a_large_collective_is_staged)
{
    struct pair pair = open_pair(NULL);
    check_sum(pair.ranks, STAGED_SIZE);
    check_example(pair.ranks, &examples[LENGTH(examples) - 1], 2 * MIB, 1);
    close_pair(&pair);
}

TEST(blocks_may_be_unequal)
{
    struct pair pair = open_pair(NULL);
    int32_t inputs[2][3] = {{1, 2, 3}, {4, 5, 6}};
    int32_t outputs[2][5] = {{0}};
    const int64_t sent[2][2] = {{1, 2}, {0, 3}};
    const int64_t received[2][2] = {{1, 0}, {2, 3}};
    struct op ops[2];
    for (int r = 0; r < 2; r++) {
        const int64_t counts[] = {3, received[r][0] + received[r][1]};
        p2pd_tensor input = integers_at(inputs[r], &counts[0]);
        p2pd_tensor output = integers_at(outputs[r], &counts[1]);
        p2pd_call call = {.kind = P2PD_ALL_TO_ALL, .input = &input, .inputs = 1, .output = &output, .outputs = 1};
        call.counts = sent[r];
        call.receive_counts = received[r];
        ops[r] = start_call(&pair.ranks[r], call);
    }
    EXPECT(ops[0], P2PD_OK);
    EXPECT(ops[1], P2PD_OK);
    const int32_t expected[2][5] = {{1}, {2, 3, 4, 5, 6}};
    CHECK(same(outputs, expected, sizeof expected));
    close_pair(&pair);
}

TEST(ranks_that_disagree_get_a_mismatch_and_go_on)
{
    struct pair pair = open_pair(NULL);
    int32_t *data[2] = {multiples(1, MIB), multiples(2, 2)};
    struct op first = start_sum(&pair.ranks[0], data[0], MIB);
    EXPECT(start_sum(&pair.ranks[1], data[1], 2), P2PD_MISMATCH);
    EXPECT(first, P2PD_MISMATCH);
    CHECK(are_multiples(data[0], 1, MIB) && are_multiples(data[1], 2, 2));
    free(data[0]);
    free(data[1]);
    check_sum(pair.ranks, INLINE_SIZE);
    close_pair(&pair);
}

static uint64_t collectives_of(const struct rank *rank)
{
    p2pd_group_info info;
    CHECK(p2pd_inspect_group(rank->client, rank->group, &info));
    return info.collectives;
}

TEST(abstaining_uses_up_one_collective)
{
    struct pair pair = open_pair(NULL);
    const struct rank *rank = &pair.ranks[0];
    const p2pd_call barrier = {.kind = P2PD_BARRIER};
    p2pd_abstain(rank->client, 0, rank->group, "first excuse");
    EXPECT_TEXT(start_call(&pair.ranks[1], barrier), P2PD_ABORTED, "first excuse");

    struct op op = new_op(rank->client);
    p2pd_abstain(op.client, op.id, rank->group, "second excuse");
    p2pd_abstain(op.client, op.id, rank->group, "it has a number already");
    p2pd_info info;
    CHECK(p2pd_inspect(op.client, op.id, &info) > P2PD_OK);
    CHECK_EQUAL(info.collective, 2);
    EXPECT_TEXT(start_call(&pair.ranks[1], barrier), P2PD_ABORTED, "second excuse");

    op = start_call(rank, barrier);
    p2pd_abstain(op.client, op.id, rank->group, "it has started");
    EXPECT(start_call(&pair.ranks[1], barrier), P2PD_OK);
    EXPECT(op, P2PD_OK);
    CHECK_EQUAL(collectives_of(rank), 3);
    close_pair(&pair);
}
