package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"math"
	"slices"
	"sync"

	"p2pd/internal/awake"
	"p2pd/internal/headroom"
	"p2pd/internal/proto"
)

// AnySource, as the source of a receive, matches every rank.
const AnySource = proto.AnySource

const nonceSize = 16

// Group is one rank's place in a group.
type Group struct {
	daemon      *Daemon
	id          uint64
	name        string
	rank        int
	nodes       []string
	sent        map[int]uint64 // the last sequence number, by destination; guarded by Daemon.writing
	collectives uint64         // how many have been started; likewise
	left        bool           // though the daemon may have yet to hear it; likewise

	// The reading goroutine keeps these, for taking the rank up again with another run of the daemon.
	record            proto.GroupRecord
	matched, doubtful map[int]uint64
	gone              map[int]proto.Departure
}

// GroupOption changes how [Daemon.Group] works.
type GroupOption func(*groupOptions)

type groupOptions struct{ token string }

// WithToken keeps out ranks that do not give the same token.
func WithToken(token string) GroupOption { return func(o *groupOptions) { o.token = token } }

// Group claims a rank, and waits until all size ranks have been claimed, on any nodes.
func (d *Daemon) Group(ctx context.Context, name string, rank, size int, opts ...GroupOption) (*Group, error) {
	var o groupOptions
	for _, opt := range opts {
		opt(&o)
	}
	what := fmt.Sprintf("join group %q as rank %d of %d", name, rank, size)
	return d.join(ctx, what, proto.Join{Name: name, Rank: rank, Size: size, Token: o.token})
}

func (d *Daemon) join(ctx context.Context, what string, f proto.Join) (*Group, error) {
	op := &operation{what: func() string { return what }}
	d.submit(ctx, op, func() (frame, error) {
		if f.Rank != int(int32(f.Rank)) || f.Size > math.MaxInt32 || len(f.Name)+len(f.Token) > proto.MaxInline {
			return nil, &failure{ErrInvalid, "the rank, size, name or token is far too large"}
		}
		f.Op, f.Nonce = op.id, make([]byte, nonceSize)
		rand.Read(f.Nonce)
		return f, nil
	})
	<-op.done
	return op.joined, op.err
}

func (d *Daemon) formed(f proto.Join, roster proto.Roster) *Group {
	record := proto.GroupRecord{Name: f.Name, Token: f.Token, Rank: f.Rank, Nonce: f.Nonce, Roster: roster}
	g := &Group{
		daemon: d, id: f.Op, name: f.Name, rank: f.Rank, nodes: record.Nodes, record: record,
		sent: map[int]uint64{}, matched: map[int]uint64{}, gone: map[int]proto.Departure{},
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.groups[g.id] = g
	return g
}

// Name returns the group's name.
func (g *Group) Name() string { return g.name }

// Rank returns this client's rank.
func (g *Group) Rank() int { return g.rank }

// Size returns the number of ranks.
func (g *Group) Size() int { return len(g.nodes) }

// Nodes returns each rank's node.
func (g *Group) Nodes() []string { return slices.Clone(g.nodes) }

// Close gives the rank up, and waits for its operations to be cancelled. It may be repeated.
func (g *Group) Close() error {
	d := g.daemon
	frozen := awake.AfterFunc(confirmTimeout, d.giveUp)
	defer frozen.Stop()
	own := func(op *operation) bool { return op.group == g }
	d.settle("the group was closed", own)
	d.writing.Lock()
	g.left = true
	d.writeLocked(nil, proto.Leave{Group: g.id})
	d.writing.Unlock()
	d.settle("the group was closed", own) // those that were started meanwhile
	return nil
}

// Message is what a receive got.
type Message struct {
	Source int
	// Tensors are in the sender's order.
	Tensors []Tensor
}

// Future is an operation in flight. The context that started it cancels it.
type Future struct {
	op      *operation
	tensors []Tensor
}

// Done is closed when the operation has ended.
func (f *Future) Done() <-chan struct{} { return f.op.done }

// Wait returns when the operation has ended. The message of a send or a collective is empty.
func (f *Future) Wait() (Message, error) {
	if <-f.op.done; f.op.err != nil {
		return Message{}, f.op.err
	}
	return Message{Source: f.op.source, Tensors: f.tensors}, nil
}

func (f *Future) err() error {
	_, err := f.Wait()
	return err
}

// Send returns once rank dst has received the tensors.
func (g *Group) Send(ctx context.Context, dst int, tag int64, tensors ...Tensor) error {
	return g.Isend(ctx, dst, tag, tensors...).err()
}

// Isend starts a send. The tensors must not change until it has ended.
func (g *Group) Isend(ctx context.Context, dst int, tag int64, tensors ...Tensor) *Future {
	whole := join(tensors)
	op := &operation{what: g.describe("send to", dst, tag), payload: whole}
	d, err := describe(tensors)
	g.send(ctx, op, proto.Send{Dst: dst, Tag: tag, Size: whole.size}, d, err)
	return &Future{op: op}
}

// Recv returns the next message from rank src with the tag. With out, it fills those tensors,
// whose dtypes and sizes, and in a batch names and shapes, must be the sender's; without, it allocates.
func (g *Group) Recv(ctx context.Context, src int, tag int64, out ...Tensor) (Message, error) {
	return g.Irecv(ctx, src, tag, out...).Wait()
}

// Irecv starts a receive. Tensors in out must not be used until it has ended.
func (g *Group) Irecv(ctx context.Context, src int, tag int64, out ...Tensor) *Future {
	own, invalid := describe(out)
	f := &Future{op: &operation{what: g.describe("receive from", src, tag)}}
	f.op.choose = func(meta []byte, size int64) (payload, error) {
		sent, err := parseDescription(meta, size)
		switch {
		case err != nil:
		case len(out) > 0:
			f.tensors, err = sent.fit(out, own, "the send", "the receive")
		case size > proto.MaxInline && size > memoryLimit():
			err = &failure{ErrLimit, fmt.Sprintf("a message of %d bytes is larger than the memory of this machine or container", size)}
		default:
			f.tensors = sent.allocate()
		}
		return join(f.tensors), err
	}
	g.recv(ctx, f.op, proto.Recv{Src: src, Tag: tag}, invalid)
	return f
}

func (g *Group) describe(verb string, peer int, tag int64) func() string {
	return func() string {
		who := fmt.Sprint("rank ", peer)
		if peer == AnySource && verb != "send to" {
			who = "any rank"
		}
		return fmt.Sprintf("%s %s in group %q, tag %d", verb, who, g.name, tag)
	}
}

func (g *Group) check(peer, lowest int) error {
	if peer < lowest || peer >= len(g.nodes) {
		return &failure{ErrInvalid, fmt.Sprintf("the group has ranks 0 to %d", len(g.nodes)-1)}
	}
	return nil
}

// send submits op, unless there is an error already.
func (g *Group) send(ctx context.Context, op *operation, f proto.Send, sent description, err error) {
	d := g.daemon
	if err = cmp.Or(err, g.check(f.Dst, 0)); err == nil {
		f.Meta, err = sent.encode()
	}
	if len(f.Meta) > proto.MaxShortDescription {
		op.payload = prefixed{f.Meta, op.payload}
		f.Size += int64(len(f.Meta))
		f.Meta = longForm(len(f.Meta))
	}
	op.group = g
	d.submit(ctx, op, func() (frame, error) {
		if err != nil {
			return nil, err
		}
		if f.Size <= proto.MaxTiny || d.reserveInline(op, f.Size, proto.InlineBudget) {
			f.Data = make([]byte, f.Size)
			_, err = op.payload.ReadAt(f.Data, 0)
		} else {
			f.Place, err = d.place(op, proto.UseSendStaging)
		}
		g.sent[f.Dst]++
		f.Op, f.Group, f.Seq = op.id, g.id, g.sent[f.Dst]
		return f, err
	})
}

func (d *Daemon) reserveInline(op *operation, size, budget int64) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if size > proto.MaxInline || d.inline+size > budget {
		return false
	}
	op.inline, d.inline = size, d.inline+size
	return true
}

// recv submits op, unless there is an error already.
func (g *Group) recv(ctx context.Context, op *operation, f proto.Recv, err error) {
	op.group = g
	g.daemon.submit(ctx, op, func() (frame, error) {
		f.Op, f.Group = op.id, g.id
		return f, cmp.Or(err, g.check(f.Src, AnySource))
	})
}

// memoryLimit bounds what a receive allocates, since Go cannot recover from an allocation that fails.
var memoryLimit = sync.OnceValue(headroom.Memory)
