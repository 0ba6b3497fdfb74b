// Package rendezvous answers two questions with no central coordinator: which nodes are in the
// cluster ([Cluster]), and which node holds which rank of a group ([Groups]).
//
// # Members
//
// A Cluster gossips names and addresses, encrypted under the cluster key, and keeps joining its seeds,
// so nodes may start in any order and a split heals. Close stops it. Gossip is a hint: a node that it
// has lost may still be in reach over links, so its verdict never removes a rank.
//
// One open TCP port in the cluster is enough. Gossip uses UDP where that passes, and [Links] elsewhere:
//
//	seeds.go       keeps joining the seeds and the lost nodes
//	entrance.go    tells the links of a forwarded port or a tunnel by which a node was joined
//	transport.go   finds each packet's way, by UDP or through a tunnel
//	duplicate.go   stops the later of two nodes with one name
//	standing.go    decides which side has the wrong key
//	remembered.go  finds the members again after a restart with no seeds
//
// # Groups
//
// Groups is a state machine. It does no I/O and reads no clock: its caller carries its messages, hands it
// the time, and calls [Groups.Tick] when asked to. On each of its nodes, a group is in one [State]:
//
//	Claim ─▶ Claiming ─propose─▶ Connecting ─pongs─▶ Accepted
//	            ▲                    │                │   │
//	            └────────abort───────┴────────────────┘   │ start
//	                                                      ▼
//	Resume ─▶ Resuming ───every rank here is back───▶ Running
//
//	A group that has started is Ended once the last of its ranks on this node has left.
//
// The group's other nodes are its peers. Each is in a state of its own, and the group announces no
// collective unless all are present or gone:
//
//	present ─parted, or its daemon has crashed─▶ away ─sync─▶ syncing ─our thaw─▶ thawing ─its thaw─▶ present
//	                                                            └─────its thaw─▶ thawed ──our thaw─▶ present
//
//	From any of these, a peer has left when its last rank has, and is lost when it is given up.
//
// The files follow a group's life:
//
//	homes.go       a node tells a few others, chosen by the group's name, of its claims
//	registry.go    those introduce the claimants to the node of rank 0, and to their rivals
//	forming.go     that node proposes a roster, and starts the group when all have accepted
//	nopath.go      or it cannot form, because two of its nodes have no path between them
//	departures.go  ranks leave, nodes are lost, and the news spreads
//	drain.go       a daemon says that it will restart
//	resume.go      the next daemon, after a drain or a crash alike, rebuilds the group from its clients
//
// A claim waits until it is granted, refused or given up with [Rank.Leave].
// A group has at most 16,384 ranks, and a node's name at most 128 bytes.
package rendezvous
