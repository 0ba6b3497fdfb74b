package profile

import (
	"cmp"
	"slices"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

// stragglerShare is the part of a recording by which a rank must be waited for more than it waits, to be named.
// A rank in the middle of a chain is waited for too, but waits just as long itself.
const stragglerShare = 0.05

// waits compares no clocks: each daemon knows who came last to each of its operations, and how much later.
func (c *Capture) waits() []proto.WaitSummary {
	type rank struct {
		epoch  uint64
		number int
	}
	type client struct {
		node   *node
		number uint64
	}
	awaited, streams, own := map[rank]*proto.WaitSummary{}, map[rank]*stream{}, map[client][]trace.Period{}
	submissions := map[client][]time.Duration{}
	for _, s := range c.streams() {
		for _, r := range s.operations {
			submissions[client{s.node, s.Client}] = append(submissions[client{s.node, s.Client}], r.Submitted)
		}
	}
	for _, times := range submissions {
		slices.Sort(times)
	}
	for _, s := range c.streams() {
		streams[rank{s.Epoch, s.Rank}] = s
		byPeer := map[int][]trace.Period{}
		for _, r := range s.operations {
			if r.Peer >= 0 && r.Peer != s.Rank {
				wait := blocked(r, submissions[client{s.node, s.Client}])
				byPeer[r.Peer], own[client{s.node, s.Client}] = append(byPeer[r.Peer], wait), append(own[client{s.node, s.Client}], wait)
			}
		}
		for peer, waits := range byPeer {
			w := cmp.Or(awaited[rank{s.Epoch, peer}], &proto.WaitSummary{Group: s.Group, Rank: peer})
			w.Seconds, w.Waiters, awaited[rank{s.Epoch, peer}] = max(w.Seconds, s.node.covered(waits).Seconds()), w.Waiters+1, w
		}
	}
	ownSeconds := map[client]float64{}
	for who, waits := range own {
		ownSeconds[who] = who.node.covered(waits).Seconds()
	}
	all := []proto.WaitSummary{}
	for who, w := range awaited {
		if s := streams[who]; s != nil {
			w.Node, w.OwnSeconds = s.node.Node.Node, ownSeconds[client{s.node, s.Client}]
		}
		all = append(all, *w)
	}
	slices.SortFunc(all, func(a, b proto.WaitSummary) int {
		return cmp.Or(cmp.Compare(b.Seconds-b.OwnSeconds, a.Seconds-a.OwnSeconds), cmp.Compare(a.Group, b.Group), cmp.Compare(a.Rank, b.Rank))
	})
	return all
}

// blocked leaves out the part of a wait after which its client still submitted more, as it does past a receive that it posted far ahead.
func blocked(r *trace.Record, submissions []time.Duration) trace.Period {
	until := r.Submitted + r.Waited
	before, _ := slices.BinarySearch(submissions, until)
	return trace.Period{From: min(until, max(r.Submitted, submissions[max(before-1, 0)])), Until: until}
}

// covered returns the recorded time that lies in at least one of the periods.
func (n *node) covered(periods []trace.Period) (total time.Duration) {
	slices.SortFunc(periods, func(a, b trace.Period) int { return cmp.Compare(a.From, b.From) })
	var reached time.Duration
	for _, p := range periods {
		if p.Until > reached {
			total, reached = total+n.recorded(max(p.From, reached), p.Until), p.Until
		}
	}
	return total
}
