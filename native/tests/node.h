/* Real daemons on loopback. Their sockets, logs and key are in the test's folder, and they die with the test. */
#ifndef TESTS_NODE_H
#define TESTS_NODE_H

#include <sys/types.h>

struct node {
    const char *name;
    const char *grace; /* A duration, or NULL for the default. */
    long seed;         /* The gossip port of a node to join, or 0. */

    /* start_node sets the rest. After the first time, it takes the same ports. */
    char socket[16];
    pid_t pid;
    long link_port, gossip_port;
};

/* Returns once the daemon is serving. */
void start_node(struct node *node);

/* Sends a signal, and returns once the daemon has ended. It does nothing if the daemon is not running. */
void stop_node(struct node *node, int signal);

void freeze_node(const struct node *node);
void thaw_node(const struct node *node);

#endif
