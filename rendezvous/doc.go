// Package rendezvous answers two questions with no central coordinator: which nodes are in the
// cluster ([Cluster]), and which node holds which rank of a group ([Groups]).
//
// A Cluster gossips names and addresses, encrypted under the cluster key, and keeps joining its seeds,
// so nodes may start in any order and a split heals. Close stops it. Gossip is a hint: a node that it
// has lost may still be in reach over links, so its verdict never removes a rank.
//
// Groups does no I/O. Ranks are claimed in messages that its caller carries, reliably and in order,
// and a claim waits until it is granted, refused or given up with [Seat.Leave].
// A group has at most 16,384 ranks, and a node's name at most 128 bytes.
package rendezvous
