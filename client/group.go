package client

import (
	"context"
	"crypto/rand"
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/proto"
)

// AnySource, as the source of a receive, matches every rank.
const AnySource = proto.AnySource

const (
	nonceSize = 16
	// leaveTimeout is a little more than a daemon lets a rank linger.
	leaveTimeout = 4 * time.Second
)

// Group is one rank's place in a group.
type Group struct {
	daemon      *Daemon
	id          uint64
	name        string
	rank        int
	nodes       []string
	label       *Label
	sent        map[int]*outgoing // by destination; guarded by Daemon.mu
	collectives uint64            // how many have been started; guarded by Daemon.writing
	left        bool              // though the daemon may have yet to hear it; likewise

	// The reader keeps these, for taking the rank up again with another run of the daemon.
	record  proto.GroupRecord
	ledgers map[int]*proto.Ledger // by source
	gone    map[int]proto.Departure
	kept    []keptCollective // in order
	spare   []byte           // the input of one that was dropped, whose memory the next reuses

	keeps      atomic.Bool   // kept is not empty
	hasMatched atomic.Bool   // some receive has
	confirmed  chan struct{} // closed when a daemon has confirmed its leaving
}

// GroupOption changes how [Daemon.Group] works.
type GroupOption func(*groupOptions)

type groupOptions struct {
	token string
	label *Label
}

// Label is what status says of a group, besides its name.
type Label = proto.Label

// WithToken keeps out ranks that do not give the same token.
func WithToken(token string) GroupOption { return func(o *groupOptions) { o.token = token } }

// WithLabel tells status what the group is for.
func WithLabel(label Label) GroupOption {
	return func(o *groupOptions) { o.label = new(label.Bounded()) }
}

// Group claims a rank, and waits until all size ranks have been claimed, on any nodes.
func (d *Daemon) Group(ctx context.Context, name string, rank, size int, opts ...GroupOption) (*Group, error) {
	var o groupOptions
	for _, opt := range opts {
		opt(&o)
	}
	what := fmt.Sprintf("join group %q as rank %d of %d", name, rank, size)
	return d.join(ctx, what, proto.Join{Name: name, Rank: rank, Size: size, Token: o.token}, o.label)
}

func (d *Daemon) join(ctx context.Context, what string, f proto.Join, label *Label) (*Group, error) {
	f.Nonce = make([]byte, nonceSize)
	rand.Read(f.Nonce)
	op := &operation{what: func() string { return what }, label: label}
	d.submit(ctx, op, func() (frame, error) {
		if f.Rank != int(int32(f.Rank)) || f.Size > math.MaxInt32 || len(f.Name)+len(f.Token) > proto.MaxInline {
			return nil, &failure{ErrInvalid, "the rank, size, name or token is far too large"}
		}
		f.Op = op.id
		return f, nil
	})
	<-op.done
	return op.joined, op.err
}

// postLabel follows a rank's join or resume, if it has a label. It needs d.writing.
func (d *Daemon) postLabel(group uint64, label *Label) {
	if label != nil {
		d.writeLocked(nil, proto.NewSetLabel(group, *label))
	}
}

// joined ends a join that has succeeded.
func (d *Daemon) joined(op *operation, roster proto.Roster) {
	f, _ := op.request.(proto.Join)
	op.joined = &Group{
		daemon: d, id: f.Op, name: f.Name, rank: f.Rank, nodes: roster.Nodes, label: op.label,
		record: proto.GroupRecord{Name: f.Name, Token: f.Token, Rank: f.Rank, Nonce: f.Nonce, Roster: roster},
		sent:   map[int]*outgoing{}, ledgers: map[int]*proto.Ledger{}, gone: map[int]proto.Departure{}, confirmed: make(chan struct{}),
	}
	d.mu.Lock()
	d.groups[f.Op] = op.joined
	d.mu.Unlock()
	d.finish(op, nil)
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
// It also waits, for up to 4 seconds, until the other ranks have the outcomes of what this one has completed.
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
	frozen.Stop()

	if g.keeps.Load() || g.hasMatched.Load() {
		ctx, cancel := awake.WithTimeout(context.Background(), leaveTimeout)
		defer cancel()
		g.awaitConfirmation(ctx)
	}
	return nil
}

func (g *Group) awaitConfirmation(ctx context.Context) {
	select {
	case <-g.confirmed:
	case <-g.daemon.ended:
	case <-ctx.Done():
	}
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
