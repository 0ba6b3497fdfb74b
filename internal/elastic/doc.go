// Package elastic lets the members of a job agree, with no master, on whether each step counted and on who is in the next.
//
// A job's history is a sequence of rosters. Each is chosen by single-decree Paxos, with one vote for each member of the roster
// before it. The member's daemon casts that vote, and first writes it to a [Record] in the member's memory, where the next daemon
// finds it. A roster holds all that there is to know, so a node that has missed some needs only the newest.
//
// Under one roster, a member goes through these phases, and its daemon reports each to all the others:
//
//	idle ─Regroup─▶ ready ─(all are ready: the step runs)─Commit─▶ succeeded or failed
//
//	From any of them it may be leaving or have exited. After a restart it is absent until it is back, or lost.
//
// When all have succeeded, each daemon votes at once for the same members and the next step. No other value can have the first
// ballot, so that needs no proposer, and takes one round trip. Anything else is a change: the first node in reach proposes it
// in a later ballot, and the next step has a new group.
//
//	search.go    a member finds its job, or founds it
//	indirect.go  it hears through other nodes of a job that it cannot reach
//	member.go    it asks to regroup, to commit and to leave
//	peers.go     nodes report to each other, and notice silence
//	view.go      each works out who can vote, and whether the step can still count
//	change.go    a proposer works out the next roster
//	paxos.go     the members vote on it
//	job.go       every node installs it
//	requests.go  the members get their answers
//
// An epoch is a change and the rosters that follow it unchanged: they share one group. A candidate is a member that waits to be
// admitted to the roster, which gives it a rank. A guest is a node with no member in the roster. The stuck timeout is how long
// members wait for one that is alive but makes no progress.
//
// One lock guards an [Engine] and its members. The package does no I/O, reads no clock and starts no goroutine.
package elastic
