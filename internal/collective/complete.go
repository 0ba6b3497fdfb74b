package collective

// A collective that moves chunks ends in a second round. A node says "recorded" when all of its ranks' results are in
// their memory, and no rank completes before every node has. So when a rank's input is its own again, every piece that
// the input feeds is final, and every result that it made is recorded wherever it is needed. No daemon's end can then
// leave another rank in need of something that is gone.

import "fmt"

// noteRecorded says that this node's own results are.
func (r *run) noteRecorded() {
	r.records.own = true
	r.relayRecords()
}

// heardRecorded may come before the run is agreed here, since the last vote can reach the other node first.
func (g *group) heardRecorded(edge int, seq uint64) error {
	r := g.runs[seq]
	if r == nil {
		return nil
	}
	if !r.votes.own {
		return fmt.Errorf("it has recorded collective %d, which this node has not voted for", seq)
	}
	r.records.heard.add(edge)
	if r.execution != nil {
		r.relayRecords()
		g.pump()
		g.advance()
	}
	return nil
}

func (r *run) relayRecords() {
	g := r.group
	m := message{kind: kindRecorded, seq: r.seq}
	if g.dueUp(r.records) {
		r.records.toldUp = true
		g.tellEach(g.neighbors[:g.above], m)
	}
	if g.dueDown(r.records) {
		r.records.toldDown = true
		g.tellEach(g.neighbors[g.above:], m)
		r.succeed()
	}
}
