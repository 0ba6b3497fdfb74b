#include "gate.h"

#include <string.h>

#include "process.h"
#include "ranks.h"

static bool copy(void *context, int64_t offset, int64_t length, void *host, bool to_host)
{
    struct gate *gate = context;
    CHECK(offset >= 0 && length >= 0 && offset + length <= gate->size);
    if (offset + length > gate->size / 2) {
        gate->reached = true;
        while (gate->state == GATE_SHUT) {
            pause_briefly();
        }
        if (gate->state == GATE_BROKEN) {
            return false;
        }
    }

    if (to_host) {
        memcpy(host, gate->data + offset, (size_t)length);
    } else {
        memcpy(gate->data + offset, host, (size_t)length);
    }
    return true;
}

p2pd_tensor gated_tensor(struct gate *gate)
{
    /* Like a device's address, this one crashes whoever reads it. */
    void *unreachable = (void *)(uintptr_t)(4 * KIB); // NOLINT(performance-no-int-to-ptr)
    p2pd_tensor tensor = bytes_at(unreachable, &gate->size);
    tensor.copier = copy;
    tensor.context = gate;
    return tensor;
}

void await_gate(struct gate *gate)
{
    while (!gate->reached) {
        pause_briefly();
    }
}
