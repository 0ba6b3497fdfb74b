package client

// When the daemon restarts, or dies, the reading goroutine connects again, presents each group's record, and posts
// again what has not ended. Meanwhile operations can be started, and end at once if they are cancelled.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/proto"
)

const (
	// redialPause is short beside the time that a daemon takes to start.
	redialPause = 20 * time.Millisecond
	// redialTimeout bounds one attempt: a socket that systemd holds accepts while there is no daemon.
	redialTimeout = time.Second
)

// reconnect returns nil once the connection works again, and otherwise why it has ended.
func (d *Daemon) reconnect() error {
	wait, how := time.Duration(d.socket.Load().welcome.GraceMilliseconds)*time.Millisecond, "died"
	if d.parting != nil {
		wait, how = time.Duration(d.parting.WaitMilliseconds)*time.Millisecond, "stopped"
	}
	lost := fmt.Sprintf("the daemon has %s on node %q", how, d.node)
	d.mu.Lock()
	over := d.cause != nil && len(d.groups) == 0
	d.mu.Unlock()
	if wait == 0 || over {
		return errors.New(lost)
	}
	d.takeStock(lost)
	d.parting = nil
	for deadline := awake.Now().Add(wait); awake.Now().Before(deadline); time.Sleep(redialPause) {
		ctx, cancel := context.WithTimeout(context.Background(), redialTimeout)
		c, err := find(ctx, d.path)
		if err == nil {
			err = c.greet(ctx)
		}
		if cancel(); err == nil {
			return d.takeUp(c)
		} else if errors.As(err, new(refusal)) {
			return fmt.Errorf("%s, and its successor does not accept this client: %w", lost, err)
		}
		if closing := d.endGivenUp(lost); closing && len(d.openGroups()) == 0 || d.impatient.Load() {
			return errors.New(lost)
		}
	}
	return fmt.Errorf("%s, and was not back within %v", lost, wait)
}

// pending returns the operations in the order in which they were posted.
func (d *Daemon) pending() []*operation {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.SortedFunc(maps.Values(d.ops), func(a, b *operation) int { return cmp.Compare(a.order, b.order) })
}

// takeStock fails what cannot be posted again, and notes in each group's record where it stands.
func (d *Daemon) takeStock(lost string) {
	d.writing.Lock()
	defer d.writing.Unlock()
	d.socket.Load().Close()
	orderly := func(g *Group) bool { return d.parting != nil && !slices.Contains(d.parting.Unfinished, int64(g.id)) }
	for _, g := range d.openGroups() {
		if g.record.Ended = g.collectives; !orderly(g) || slices.Contains(d.parting.Doubtful, int64(g.id)) {
			g.doubtful = maps.Clone(g.sent)
		}
	}
	for _, op := range d.pending() {
		begun := op.matched
		switch f := op.request.(type) {
		case proto.Send, proto.Recv, proto.Join, proto.Store, proto.Move:
		case proto.Collective:
			record := &op.group.record
			record.Ended = min(record.Ended, f.Seq-1)
			if begun = !orderly(op.group) && op.posted && op.collective.work != nil; begun {
				record.Written = max(record.Written, f.Seq)
			}
		default:
			begun = true
		}
		if begun {
			d.finish(op, &failure{ErrDaemon, lost + " while this was under way"})
		}
		op.posted = false
	}
}

func (d *Daemon) openGroups() []*Group {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Values(d.groups))
}

// endGivenUp also reports whether the connection is being closed.
func (d *Daemon) endGivenUp(lost string) bool {
	for _, op := range d.pending() {
		d.mu.Lock()
		code := op.givenUp
		d.mu.Unlock()
		if f, isSend := op.request.(proto.Send); code != proto.OK && isSend && f.Seq <= op.group.doubtful[f.Dst] {
			d.done(op, proto.Done{Code: code, Text: lost + ", so whether the message arrived is not known"})
		} else if code != proto.OK {
			d.done(op, proto.Done{Code: code, Text: lost + ", and is not back yet"})
		}
	}
	return d.ending() != nil
}

func (d *Daemon) takeUp(c *connection) error {
	d.writing.Lock()
	defer d.writing.Unlock()
	d.adopt(c)
	closing := d.endGivenUp("the daemon has restarted")
	d.remap()
	posted := map[*Group]uint64{} // the last collective
	for _, g := range d.openGroups() {
		g.left = g.left || closing // which spares the other ranks the wait for it
		if d.writeLocked(nil, proto.Resume{Group: g.id, GroupRecord: g.state()}); !g.left {
			posted[g] = g.record.Ended
		}
	}
	if closing {
		return errors.New("the connection was closed")
	}
	abstain := func(g *Group, through uint64) {
		for ; posted[g] < through; posted[g]++ {
			d.writeLocked(nil, proto.Abstain{Group: g.id, Seq: posted[g] + 1, Reason: "it was given up while its daemon restarted"})
		}
	}
	for _, op := range d.pending() {
		if f, isCollective := op.request.(proto.Collective); isCollective {
			if _, open := posted[op.group]; open {
				abstain(op.group, f.Seq-1)
				posted[op.group] = f.Seq
			}
		}
		op.posted = d.writeLocked(nil, op.request)
	}
	for g := range posted {
		abstain(g, g.collectives)
	}
	return nil
}

// remap shares again the staging, the work areas, and the tensors that are in use. Others are shared when they next are.
func (d *Daemon) remap() {
	for use, s := range d.staging {
		d.writeLocked(s.file, proto.Map{Region: uint64(use), Size: proto.StagingSize, Use: use})
	}
	d.remapWorkAreas()
	for s := range d.regions {
		s.forget(d)
	}
	clear(d.regions)
	for _, op := range d.pending() {
		for _, s := range op.shared {
			d.share(s)
		}
	}
}

// state needs Daemon.writing.
func (g *Group) state() proto.GroupRecord {
	record := g.record
	record.Gone, record.Left = slices.Collect(maps.Values(g.gone)), g.left
	for rank := range g.nodes {
		if peer := (proto.PeerRecord{Rank: rank, Matched: g.matched[rank], Doubtful: g.doubtful[rank]}); peer.Matched+peer.Doubtful > 0 {
			record.Peers = append(record.Peers, peer)
		}
	}
	return record
}

func (d *Daemon) noteGone(f proto.Gone) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if g := d.groups[f.Group]; f.Rank == proto.OwnRank {
		delete(d.groups, f.Group)
	} else if g != nil {
		g.gone[f.Rank] = f.Departure
	}
}
