/* A tensor that only a copier can reach. The test can hold a transfer up half-way, or make it fail there. */
#ifndef TESTS_GATE_H
#define TESTS_GATE_H

#include <stdatomic.h>

#include "p2pd.h"

enum gate_state { GATE_OPEN, GATE_SHUT, GATE_BROKEN };

struct gate {
    unsigned char *data;
    int64_t size;
    _Atomic enum gate_state state; /* What becomes of copies that reach into the second half. */
    atomic_bool reached;
};

p2pd_tensor gated_tensor(struct gate *gate);

/* Returns once a copy has come to the gate. */
void await_gate(struct gate *gate);

#endif
