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
