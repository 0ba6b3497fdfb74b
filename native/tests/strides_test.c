/* Seeded views with any strides, through real daemons, against a copy that is made one element at a time. */
#include <stdlib.h>
#include <string.h>

#include "data.h"
#include "ranks.h"

enum { MAX_RANK = 5 };

struct view {
    int64_t rank, element_size;
    int64_t shape[MAX_RANK], strides[MAX_RANK];
    unsigned char *storage; /* No larger than the view needs, so that the sanitizer sees a step outside. */
    int64_t storage_size, first;
};

static int64_t count_of(const struct view *view)
{
    int64_t count = 1;
    for (int64_t d = 0; d < view->rank; d++) {
        count *= view->shape[d];
    }
    return count;
}

static int64_t offset_of(const struct view *view, int64_t index)
{
    int64_t offset = view->first;
    for (int64_t d = MAX_RANK - 1; d >= 0; d--) {
        if (d < view->rank) {
            offset += index % view->shape[d] * view->strides[d];
            index /= view->shape[d];
        }
    }
    return offset;
}

/* One dimension is as long as it takes to come to about `size` bytes. */
static struct view random_shape(uint64_t *seed, int64_t element_size, int64_t size)
{
    struct view view = {.rank = below(seed, MAX_RANK + 1), .element_size = element_size};
    for (int64_t d = 0; d < view.rank; d++) {
        view.shape[d] = 1 + below(seed, 6);
    }
    if (view.rank > 0) {
        int64_t factor = size / (count_of(&view) * element_size);
        view.shape[below(seed, view.rank)] *= below(seed, 20) == 0 ? 0 : factor + 1;
    }
    return view;
}

/* Orders the dimensions at random, with gaps and reversals. A view that is only read may also repeat elements. */
static void lay_out(uint64_t *seed, struct view *view, bool read_only)
{
    int64_t order[MAX_RANK] = {4, 3, 2, 1, 0};
    for (int64_t swaps = below(seed, 3); swaps > 0; swaps--) {
        int64_t i = below(seed, MAX_RANK);
        int64_t j = below(seed, MAX_RANK);
        int64_t kept = order[i];
        order[i] = order[j];
        order[j] = kept;
    }

    view->first = 0;
    view->storage_size = view->element_size;
    for (int64_t i = 0; i < MAX_RANK; i++) {
        int64_t d = order[i];
        if (d >= view->rank) {
            continue;
        }
        int64_t gap = below(seed, 3) == 0 ? below(seed, 9) : 0;
        bool repeated = read_only && below(seed, 10) == 0;
        int64_t stride = repeated ? 0 : view->storage_size + gap;
        int64_t reach = view->shape[d] == 0 ? 0 : stride * (view->shape[d] - 1);
        bool reversed = below(seed, 5) == 0;
        view->strides[d] = reversed ? -stride : stride;
        view->first += reversed ? reach : 0;
        view->storage_size += reach;
    }
    view->storage = random_bytes(*seed, view->storage_size);
}

static p2pd_tensor tensor_of(const struct view *view, const char *dtype)
{
    return (p2pd_tensor){
        .data = view->storage + view->first,
        .dtype = dtype,
        .element_size = view->element_size,
        .rank = view->rank,
        .shape = view->shape,
        .strides = view->strides,
    };
}

/* Returns what the storage of `to` must hold after a copy. The gaps stay as they are. */
static unsigned char *after_copy(const struct view *from, const struct view *to)
{
    unsigned char *expected = zeros(to->storage_size);
    memcpy(expected, to->storage, (size_t)to->storage_size);
    int64_t count = count_of(from);
    for (int64_t i = 0; i < count; i++) {
        memcpy(expected + offset_of(to, i), from->storage + offset_of(from, i), (size_t)from->element_size);
    }
    return expected;
}

static void copy_through(const struct rank ranks[2], p2pd_tensor from, p2pd_tensor to, bool broadcast)
{
    struct op ops[2];
    if (broadcast) {
        ops[0] = start_call(&ranks[0], (p2pd_call){.kind = P2PD_BROADCAST, .input = &from, .inputs = 1});
        ops[1] = start_call(&ranks[1], (p2pd_call){.kind = P2PD_BROADCAST, .output = &to, .outputs = 1});
    } else {
        ops[0] = send_tensor(&ranks[0], 0, from);
        ops[1] = receive_tensor(&ranks[1], 0, to);
    }
    EXPECT(ops[0], P2PD_OK);
    EXPECT(ops[1], P2PD_OK);
}

static void check_seed(const struct rank ranks[2], uint64_t number, int64_t size)
{
    /* Chunks end in the middle of the elements of odd sizes. */
    static const struct {
        const char *name;
        int64_t size;
    } dtypes[] = {{"complex128", 16}, {"S7", 7}, {"int64", 8}, {"int32", 4}, {"S3", 3}, {"int16", 2}, {"uint8", 1}};
    uint64_t seed = number;
    int64_t dtype = below(&seed, size > MIB ? 3 : (int64_t)LENGTH(dtypes)); /* The check of small elements is slow. */

    struct view from = random_shape(&seed, dtypes[dtype].size, size);
    struct view to = from;
    lay_out(&seed, &from, true);
    lay_out(&seed, &to, false);
    unsigned char *expected = after_copy(&from, &to);

    const char *name = dtypes[dtype].name;
    copy_through(ranks, tensor_of(&from, name), tensor_of(&to, name), number % 2 == 0);
    if (!same(expected, to.storage, to.storage_size)) {
        FAIL("seed %llu with %lld bytes gives other data", (unsigned long long)number, (long long)size);
    }
    free(expected);
    free(from.storage);
    free(to.storage);
}

TEST(strided_tensors_are_gathered_and_scattered_exactly)
{
    struct pair pair = open_pair(NULL);
    for (uint64_t seed = 0; seed < 600; seed++) {
        check_seed(pair.ranks, seed, (int64_t)seed);
    }
    for (uint64_t seed = 0; seed < 40; seed++) {
        check_seed(pair.ranks, seed, 100 * KIB);
    }
    for (uint64_t seed = 0; seed < 6; seed++) {
        check_seed(pair.ranks, seed, 5 * MIB);
    }
    close_pair(&pair);
}
