// Package profile turns the recordings of several nodes into one trace, or into statistics. It knows no network.
//
//	capture.go  puts the records on one clock, and sorts them into streams and links
//	fetches.go  has the statistics and the rows of fetches of weights
//	queue.go    gives each queue's length over time
//	summary.go  and waits.go are the statistics
//	connections.go has the statistics and the rows of NCCL's connections
//	spans.go    has those of the spans that clients have added
//	chrome.go   is the trace for Perfetto, with arrows.go; hta.go is the one for HTA, and merge.go adds those of torch.profiler
package profile

import (
	"cmp"
	"slices"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

// Reading is one comparison of a node's clock with the caller's: the two showed Theirs and Ours, give or take Error.
type Reading struct{ Theirs, Ours, Error time.Duration }

// Node is what one node recorded.
type Node struct {
	proto.RecordingStatus
	Host string
	trace.Cut
	Records []trace.Record
	// Wall is the node's time of day at the cut.
	Wall time.Time
	// Early and Late are from before and after the records, so that drift is allowed for.
	Early, Late Reading

	programs []*program // New moves their spans out of Records
}

// translate converts a time to the caller's clock.
func (n *Node) translate(at time.Duration) time.Duration {
	early, late := n.Early.Ours-n.Early.Theirs, n.Late.Ours-n.Late.Theirs
	share := float64(at-n.Early.Theirs) / float64(max(1, n.Late.Theirs-n.Early.Theirs))
	return at + early + time.Duration(min(max(share, 0), 1)*float64(late-early))
}

// Capture is the records of all nodes on one clock, which starts at origin.
type Capture struct {
	origin   time.Time
	statuses []proto.RecordingStatus
	nodes    []*node
}

type node struct {
	*Node
	streams     []*stream
	out, in     []*link
	reductions  []*trace.Record
	connections []*connection
}

type stream struct {
	trace.Track
	node               *node
	operations         []*trace.Record // by submission
	htaRank, htaStream int
}

type link struct {
	trace.Track
	chunks []*trace.Record // by end
}

// New takes the nodes' records over. zero is the time of day at which the caller's clock showed 0.
func New(zero time.Time, nodes []*Node) *Capture {
	c := &Capture{}
	for _, n := range nodes {
		n.takePrograms()
	}

	var first *time.Duration
	eachTime := func(f func(*Node, *time.Duration)) {
		for _, n := range nodes {
			for i := range n.Records {
				r := &n.Records[i]
				f(n, &r.Submitted)
				f(n, &r.Started)
				f(n, &r.Ended)
			}
			for _, p := range n.programs {
				for i := range p.spans {
					f(n, &p.spans[i].Start)
					f(n, &p.spans[i].End)
				}
			}
			for i := range n.Periods {
				f(n, &n.Periods[i].From)
				f(n, &n.Periods[i].Until)
			}
			if n.Error == "" {
				f(n, &n.At)
			}
		}
	}
	eachTime(func(n *Node, at *time.Duration) {
		*at = n.translate(*at)
		if first == nil || *at < *first {
			first = at
		}
	})
	if first != nil {
		shift := *first
		c.origin = zero.Add(shift)
		eachTime(func(_ *Node, at *time.Duration) { *at -= shift })
	}
	for _, n := range nodes {
		n.ClockErrorSeconds = max(n.Early.Error, n.Late.Error).Seconds()
		c.statuses = append(c.statuses, n.RecordingStatus)
		if n.Error == "" {
			c.nodes = append(c.nodes, sortOut(n))
		}
	}
	c.numberForHTA()
	c.pairConnections()
	return c
}

// Nodes says what each node gave.
func (c *Capture) Nodes() []proto.RecordingStatus { return c.statuses }

func sortOut(given *Node) *node {
	n := &node{Node: given}
	type place struct {
		track int32
		kind  trace.Kind
	}
	records := map[place][]*trace.Record{}
	for i := range n.Records {
		r := &n.Records[i]
		records[place{r.Track, r.Kind}] = append(records[place{r.Track, r.Kind}], r)
	}
	for i, track := range n.Tracks {
		of := func(kind trace.Kind) []*trace.Record { return records[place{int32(i), kind}] }
		if track.Group != "" {
			operations := of(trace.KindOperation)
			slices.SortFunc(operations, func(a, b *trace.Record) int { return cmp.Compare(a.Number, b.Number) })
			n.streams = append(n.streams, &stream{Track: track, node: n, operations: operations})
		}
		if chunks := of(trace.KindChunkOut); chunks != nil {
			n.out = append(n.out, &link{track, chunks})
		}
		if chunks := of(trace.KindChunkIn); chunks != nil {
			n.in = append(n.in, &link{track, chunks})
		}
		if samples := of(trace.KindSample); samples != nil {
			n.connections = append(n.connections, newConnection(n, track.Connection, samples))
		}
		n.reductions = append(n.reductions, of(trace.KindReduction)...)
	}
	slices.SortFunc(n.streams, func(a, b *stream) int {
		return cmp.Or(cmp.Compare(a.Group, b.Group), cmp.Compare(a.Epoch, b.Epoch), cmp.Compare(a.Rank, b.Rank))
	})
	slices.SortStableFunc(n.connections, compareConnections)
	byTag := func(a, b *link) int { return cmp.Or(cmp.Compare(a.Peer, b.Peer), cmp.Compare(a.Tag, b.Tag)) }
	slices.SortStableFunc(n.out, byTag)
	slices.SortStableFunc(n.in, byTag)
	slices.SortFunc(n.reductions, func(a, b *trace.Record) int { return cmp.Compare(a.Started, b.Started) })
	return n
}

func (c *Capture) streams() (all []*stream) {
	for _, n := range c.nodes {
		all = append(all, n.streams...)
	}
	return all
}

// recorded returns how much of the time from one moment until another the node was recording.
func (n *node) recorded(from, until time.Duration) (total time.Duration) {
	first, _ := slices.BinarySearchFunc(n.Periods, from, func(p trace.Period, at time.Duration) int { return cmp.Compare(p.Until, at) })
	for _, p := range n.Periods[first:] {
		if p.From >= until {
			break
		}
		total += min(p.Until, until) - max(p.From, from)
	}
	return total
}

func (n *node) span() time.Duration { return n.recorded(0, n.At) }
