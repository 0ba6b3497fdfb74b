package rendezvous

import (
	"flag"
	"slices"
	"testing"
	"time"
)

var nodeCount = flag.Int("nodes", 300, "how many nodes the large groups span")

const ranksPerNode = 8

// count returns how many messages have passed between nodes since it was last called.
func (w *world) count() (total int) {
	for _, sent := range w.sent {
		total += sent
	}
	clear(w.sent)
	return total
}

// formLarge has the ranks of each node claim at random times within the span.
func formLarge(t *testing.T, w *world, perNode int, span time.Duration) []*client {
	clients := make([]*client, perNode*len(w.hosts))
	for rank := range clients {
		w.after(w.within(span), func() { clients[rank] = w.claim(w.hosts[rank/perNode], rank, len(clients), "") })
	}
	w.runFor(span + moment)
	mustHaveFormed(t, clients...)
	return clients
}

func TestALargeGroupFormsAndClosesWithAFewMessagesForEachRank(t *testing.T) {
	w := cluster(t, *nodeCount)
	nodes, ranks := len(w.hosts), len(w.hosts)*ranksPerNode
	atMost := func(step string, limit int) {
		count := w.count()
		t.Logf("%s: %d messages for %d ranks on %d nodes", step, count, ranks, nodes)
		if count > limit {
			t.Errorf("the limit is %d", limit)
		}
	}

	clients := formLarge(t, w, ranksPerNode, time.Second)
	atMost("forming", 4*ranks+40*nodes)
	w.runFor(time.Hour)
	atMost("an idle hour", 10*nodes)

	// A node has its parent, its children, and one on each side of the ring.
	watched := 0
	for _, h := range w.hosts {
		watched += len(h.daemon.watchers)
		if len(h.daemon.watchers) > fanOut+3 || len(h.daemon.opened) != len(h.daemon.watchers) {
			t.Fatalf("%s watches %d nodes, and opened links to %d", h.name, len(h.daemon.watchers), len(h.daemon.opened))
		}
	}
	t.Logf("%d nodes are watched in all", watched)

	for _, c := range clients[1:] {
		w.after(w.within(time.Second), c.leave)
	}
	w.runFor(10 * time.Second)
	atMost("closing", homeCount*ranks+50*nodes)
	if len(clients[0].gone) != ranks-1 {
		t.Errorf("the last rank knows of %d departures", len(clients[0].gone))
	}
	clients[0].leave()
	w.runFor(calmDown)
	w.checkNothingIsLeft()
}

func TestASmallGroupInALargeClusterInvolvesOnlyItsHomes(t *testing.T) {
	w := cluster(t, *nodeCount)
	hosts := w.byScore()
	clients := w.claimAll(hosts[10:14]...)
	w.runFor(time.Minute)
	mustHaveFormed(t, clients...)
	for _, c := range clients {
		c.leave()
	}
	w.runFor(time.Minute)

	for place, h := range hosts {
		if involved := place < homeCount || place >= 10 && place < 14; h.touched != involved {
			t.Errorf("the node in place %d: sent to, %v", place, h.touched)
		}
	}
}

// The root of the tree dies with its children, and so does a stretch of the ring.
func TestEveryRankOfALargeGroupLearnsOfNodesThatDieTogether(t *testing.T) {
	w := cluster(t, *nodeCount)
	clients := formLarge(t, w, 1, moment)
	w.count()
	const dead = 3 * fanOut
	for _, h := range w.hosts[:dead] {
		w.halt(h, 0)
	}

	w.runFor(5 * testGrace)
	for _, c := range clients[dead:] {
		if len(c.gone) != dead {
			t.Fatalf("%v knows of %d departures", c, len(c.gone))
		}
	}
	count := w.count()
	t.Logf("%d messages", count)
	if count > 100*len(w.hosts) {
		t.Error("that is too many")
	}
}

func TestARestartInALargeGroupTakesAFewMessagesForEachNode(t *testing.T) {
	w := cluster(t, *nodeCount)
	clients := formLarge(t, w, 1, moment)
	w.runFor(time.Minute)
	w.count()

	h := w.hosts[1]
	w.drain(h, func() { w.after(moment, func() { w.revive(h, moment) }) })
	w.runFor(2 * testRestartWait)
	mustHaveFormed(t, clients...)
	story{world: w}.checkRanksAgree()
	count := w.count()
	t.Logf("%d messages", count)
	if count > 20*len(w.hosts) {
		t.Error("that is too many")
	}
}

func TestRelayedNewsDoesNotOvertakeTheOutcomeOfASend(t *testing.T) {
	w := cluster(t, 2*fanOut)
	clients := formLarge(t, w, 1, moment)
	leaver, sender, bystander := clients[5], clients[25], clients[28]
	sender.path.sending = true
	w.cut(leaver.host, sender.host, true)
	leaver.leave()

	w.runFor(testGrace - time.Second)
	if len(sender.gone) != 0 || len(bystander.gone) != 1 {
		t.Fatalf("while the link stalls, the sender knows of %v and the bystander of %v", sender.gone, bystander.gone)
	}
	w.cut(leaver.host, sender.host, false)
	w.runFor(moment)
	if !sender.gone[5].Orderly {
		t.Fatalf("the sender knows of %v", sender.gone)
	}
}

func TestRelayedNewsDoesNotWaitForADaemonThatHasExited(t *testing.T) {
	w := cluster(t, 2*fanOut)
	clients := formLarge(t, w, 1, moment)
	leaver, sender := clients[5], clients[25]
	sender.path.sending = true
	leaver.leave()
	w.halt(leaver.host, moment)

	w.runFor(3 * indirectDelay)
	if !sender.gone[5].Orderly {
		t.Fatalf("the sender knows of %v", sender.gone)
	}
}

// Data may pass between any two nodes of a large group, and would be lost with such links.
func TestALargeGroupStartsWithNoLinksLeftOverFromARestartOrAFailure(t *testing.T) {
	w := cluster(t, 2*fanOut)
	others := slices.DeleteFunc(slices.Clone(w.hosts[2:]), func(h *host) bool { return slices.Contains(w.byScore()[:homeCount], h) })
	a, restarted, cutOff := others[0], others[10], others[20]
	for _, h := range []*host{restarted, cutOff} {
		a.daemon.send(h.name, message{kind: kindPing})
	}
	w.runFor(moment)
	w.cut(a, cutOff, true)
	cutOff.daemon.send(a.name, message{kind: kindPing})
	w.runFor(2 * testGrace)
	w.cut(a, cutOff, false)
	w.halt(restarted, 0)
	w.boot(restarted)
	live, _ := w.members()
	restarted.daemon.SetMembers(w.now, live, nil) // Gossip has yet to tell the others.

	formLarge(t, w, 1, moment)
	for _, h := range []*host{restarted, cutOff} {
		if b := a.daemon.bundles[h.name]; b != nil && b.far != h.daemon.bundles[a.name] {
			t.Errorf("the links to %s are stale", h.name)
		}
	}
}
