package rendezvous

import (
	"strings"
	"testing"

	"p2pd/link"
)

// sever cuts two nodes apart, and has the links of each find that there is no path.
func (w *world) sever(a, b *host) (find func()) {
	w.cut(a, b, true)
	there := &link.DialError{From: a.name, To: b.name, Cause: "no answer"}
	back := &link.DialError{From: b.name, To: a.name, Cause: "no answer"}
	return func() {
		a.daemon.Down(w.now, b.name, &link.NoPathError{Outbound: there, Inbound: back}, false)
		b.daemon.Down(w.now, a.name, &link.NoPathError{Outbound: back, Inbound: there}, false)
	}
}

func TestEveryRankIsToldWhenTwoNodesOfItsGroupHaveNoPath(t *testing.T) {
	for _, pair := range [][2]int{{0, 1}, {0, 3}, {1, 2}, {2, 3}} {
		w := cluster(t, 8)
		a, b := w.hosts[pair[0]], w.hosts[pair[1]]
		find := w.sever(a, b)
		clients := w.claimAll(w.hosts[0], w.hosts[1], w.hosts[2], w.hosts[3], w.hosts[3], w.hosts[0])
		w.runFor(moment)
		find()
		w.runFor(moment)

		for _, c := range clients {
			if !c.noPath || !strings.Contains(c.refusal, `node "`+a.name+`" cannot dial node "`+b.name+`"`) {
				t.Errorf("with no path between %v, %v: formed %v, refusal %q", pair, c, c.formed, c.refusal)
			}
			rank, node := c.rank.Objector()
			isOfThePair := node == a.name || node == b.name
			if !isOfThePair || node == c.rank.claim.node || clients[rank].rank.claim.node != node {
				t.Errorf("with no path between %v, %v blames rank %d on node %q", pair, c, rank, node)
			}
		}
	}
}

func TestAGroupFormsWithNoPathToOneOfItsHomes(t *testing.T) {
	w := cluster(t, 8)
	hosts := w.byScore()
	find := w.sever(hosts[5], hosts[0])
	first := w.claim(hosts[5], 0, 2, "")
	w.runFor(moment)
	find()
	w.runFor(moment)

	second := w.claim(hosts[6], 1, 2, "")
	w.runFor(moment)
	mustHaveFormed(t, first, second)
}

// cutOffPair returns a cluster in which ranks 0 and 1 of a group of 3 have been told that they have no path.
func cutOffPair(t *testing.T) *world {
	t.Helper()
	w := cluster(t, 8)
	find := w.sever(w.hosts[0], w.hosts[1])
	first, second := w.claim(w.hosts[0], 0, 3, ""), w.claim(w.hosts[1], 1, 3, "")
	w.runFor(moment)
	find()
	w.runFor(moment)
	if !first.noPath || !second.noPath {
		t.Fatalf("the refusals are %q and %q", first.refusal, second.refusal)
	}
	return w
}

func TestARankThatComesAfterTheOthersWereCutOffIsToldToo(t *testing.T) {
	w := cutOffPair(t)
	w.runFor(verdictMemory / 2)
	late := w.claim(w.hosts[2], 2, 3, "")
	w.runFor(moment)
	if !late.noPath || !strings.Contains(late.refusal, "cannot dial") {
		t.Errorf("the refusal is %q", late.refusal)
	}
}

func TestAGroupThatWasCutOffCanBeTriedAgain(t *testing.T) {
	stories := map[string]struct {
		event func(w *world)
		order []int
	}{
		"a rank that was told comes first": {func(*world) {}, []int{1, 2, 0}},
		"time has passed":                  {func(w *world) { w.runFor(verdictMemory) }, []int{2, 1, 0}},
		"a daemon has restarted": {func(w *world) {
			w.halt(w.hosts[1], 0)
			w.boot(w.hosts[1])
			w.gossip()
		}, []int{2, 1, 0}},
	}
	for name, story := range stories {
		t.Run(name, func(t *testing.T) {
			w := cutOffPair(t)
			w.cut(w.hosts[0], w.hosts[1], false)
			story.event(w)
			var clients []*client
			for _, rank := range story.order {
				w.runFor(moment)
				clients = append(clients, w.claim(w.hosts[rank], rank, 3, ""))
			}
			w.runFor(10 * moment)
			mustHaveFormed(t, clients...)
		})
	}
}
