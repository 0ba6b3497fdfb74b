package daemon

import (
	"crypto/rand"
	"fmt"
	"math"
	"slices"
	"time"

	"p2pd/internal/observe"
	"p2pd/internal/proto"
	"p2pd/link"
)

const (
	maxBench = 10 * time.Minute
	// benchTransfers starts a range of transfer numbers that no receiver hands out.
	benchTransfers = 1 << 63
)

// bench measures the links to a node with chunks that it does not expect, and so reads, acknowledges and discards.
// That needs nothing of the other daemon. Daemon.mu guards it.
type bench struct {
	session  *session
	op       uint64
	node     string
	transfer uint64
	data     []byte
	duration time.Duration

	flying  map[link.Key]bool
	offset  int64
	started time.Time // at the first receipt, so that opening the links is not counted
	bytes   int64
	before  []proto.LinkStatus
}

func (s *session) startBench(f proto.Bench) {
	d := s.daemon
	duration := time.Duration(f.Milliseconds) * time.Millisecond
	problem := ""
	switch _, known := d.known[f.Node]; {
	case !known || f.Node == d.config.Name:
		problem = "it is not another node of the cluster"
	case duration <= 0 || duration > maxBench:
		problem = fmt.Sprintf("a run lasts from 1ms to %v", maxBench)
	case d.bench != nil:
		problem = "this daemon is running a benchmark already"
	}
	if problem != "" {
		s.Done(proto.Done{Op: f.Op, Code: proto.Invalid, Text: problem})
		return
	}
	d.benched++
	b := &bench{
		session: s, op: f.Op, node: f.Node, transfer: benchTransfers + d.benched, duration: duration,
		data: make([]byte, d.config.Chunks.Max), flying: map[link.Key]bool{},
	}
	rand.Read(b.data)
	d.bench, b.before = b, b.links()
	b.feed()
}

func (b *bench) links() []proto.LinkStatus {
	return slices.DeleteFunc(observe.DescribeLinks(b.session.daemon.links.Links()), func(l proto.LinkStatus) bool {
		return l.Peer != b.node || l.Role != string(link.Outgoing)
	})
}

func (b *bench) feed() {
	links, size := b.session.daemon.links, int64(len(b.data))
	for window := links.Window(b.node, size); int64(len(b.flying))*size < window; b.offset += size {
		key := link.Key{Flow: b.transfer, Index: b.offset}
		b.flying[key] = true
		links.Put(b.node, link.Chunk{Key: key, Data: b.data, Share: b.transfer, Behind: math.MaxInt32})
	}
}

func (b *bench) sent(key link.Key) {
	delete(b.flying, key)
	if b.started.IsZero() {
		b.started = time.Now()
	} else {
		b.bytes += int64(len(b.data))
	}
	elapsed := time.Since(b.started)
	if elapsed < b.duration {
		b.feed()
		return
	}
	result := proto.BenchResult{Bytes: b.bytes, Seconds: elapsed.Seconds(), Links: b.links()}
	for i := range result.Links {
		l := &result.Links[i]
		for _, old := range b.before {
			if old.Tag == l.Tag && old.SentBytes <= l.SentBytes {
				l.SentBytes, l.SentChunks = l.SentBytes-old.SentBytes, l.SentChunks-old.SentChunks
			}
		}
	}
	b.stop()
	b.session.reply(b.op, result)
}

func (b *bench) finish(code proto.Code, reason string) {
	b.stop()
	b.session.Done(proto.Done{Op: b.op, Code: code, Text: reason})
}

func (b *bench) stop() {
	d := b.session.daemon
	for key := range b.flying {
		d.links.Recall(b.node, key)
	}
	d.bench = nil
}
