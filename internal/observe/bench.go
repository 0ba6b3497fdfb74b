package observe

import (
	"context"
	"crypto/rand"
	"math"
	"slices"
	"time"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/link"
	"p2pd/rendezvous"
)

const maxBench = 10 * time.Minute

// Bench asks for the speed of the links to a node.
type Bench struct {
	Flows     *flow.Layer
	Node      string
	Duration  time.Duration
	ChunkSize int64
}

// Bench sends chunks that the other node reads, acknowledges and discards.
func (o *Observer) Bench(ctx context.Context, b Bench) (proto.BenchResult, error) {
	switch {
	case !o.isOtherMember(b.Node):
		return proto.BenchResult{}, proto.Errorf(proto.Invalid, "it is not another node of the cluster")
	case b.Duration <= 0 || b.Duration > maxBench:
		return proto.BenchResult{}, proto.Errorf(proto.Invalid, "a run lasts from 1ms to %v", maxBench)
	case !o.benching.CompareAndSwap(false, true):
		return proto.BenchResult{}, proto.Errorf(proto.Invalid, "this daemon is running a benchmark already")
	}
	defer o.benching.Store(false)

	before := o.outgoingLinks(b.Node)
	result, err := b.run(ctx)
	result.Links = o.outgoingLinks(b.Node)
	for i := range result.Links {
		l := &result.Links[i]
		for _, old := range before {
			if old.Tag == l.Tag && old.SentBytes <= l.SentBytes {
				l.SentBytes -= old.SentBytes
				l.SentChunks -= old.SentChunks
			}
		}
	}
	return result, err
}

func (o *Observer) isOtherMember(node string) bool {
	named := func(m rendezvous.Member) bool { return m.Name == node }
	live, lost := o.subject.Cluster.Members()
	return node != o.name && slices.ContainsFunc(slices.Concat(live, lost), named)
}

func (o *Observer) outgoingLinks(node string) []proto.LinkStatus {
	return slices.DeleteFunc(describeLinks(o.subject.Links.Links()), func(l proto.LinkStatus) bool {
		return l.Peer != node || l.Role != string(link.Outgoing)
	})
}

// noise is the source of a benchmark's flow. Its owner guards it.
type noise struct {
	Bench
	out  flow.Out
	data []byte

	put, sent int64     // chunks
	started   time.Time // at the first receipt, so that opening the links is not counted
	result    proto.BenchResult
	ended     chan error
}

func (b Bench) run(ctx context.Context) (proto.BenchResult, error) {
	n := &noise{Bench: b, data: make([]byte, b.ChunkSize), ended: make(chan error, 1)}
	rand.Read(n.data)
	owner := b.Flows.NewOwner()
	owner.Lock()
	n.out.Offer(owner, n, b.Node, flow.Discard, nil)
	n.out.SetLead(flow.Unlimited)
	n.feed()
	owner.Unlock()

	var err error
	select {
	case err = <-n.ended:
	case <-ctx.Done():
		err = ctx.Err()
	}
	owner.Lock()
	defer owner.Unlock()
	n.out.Close()
	return n.result, err
}

func (n *noise) feed() {
	window := n.Flows.Path().Window(n.Node, n.ChunkSize)
	for (n.put-n.sent)*n.ChunkSize < window {
		n.out.Put(n.put, link.Chunk{Data: n.data, Behind: math.MaxInt32, Prompt: true})
		n.put++
	}
}

func (n *noise) end(err error) {
	n.out.Close()
	n.ended <- err
}

func (n *noise) Sent(int64) {
	n.sent++
	if n.started.IsZero() {
		n.started = time.Now()
	} else {
		n.result.Bytes += n.ChunkSize
	}
	elapsed := time.Since(n.started)
	n.result.Seconds = elapsed.Seconds()
	if elapsed < n.Duration {
		n.feed()
	} else {
		n.end(nil)
	}
}

// Refused is for a chunk that overtook the offer when the other node had no spare buffer.
func (n *noise) Refused(index int64) {
	n.out.Recall(index)
	n.sent++
	n.feed()
}

func (n *noise) Lost(cause error) { n.end(proto.Errorf(proto.PeerLost, "%v", cause)) }
func (n *noise) Finished(outcome flow.Outcome) {
	n.end(proto.Errorf(proto.Aborted, "%s", outcome.Reason))
}
func (*noise) Credited()          {}
func (*noise) Heard([]byte) error { return nil }
