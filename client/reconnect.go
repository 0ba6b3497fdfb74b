package client

// When the daemon restarts, or dies, the reader connects again, presents each group's record, and posts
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
	waitMilliseconds, how := d.socket.Load().welcome.GraceMilliseconds, "died"
	if d.parting != nil {
		waitMilliseconds, how = d.parting.WaitMilliseconds, "stopped"
	}
	wait := time.Duration(waitMilliseconds) * time.Millisecond
	lost := fmt.Sprintf("the daemon has %s on node %q", how, d.node)
	if wait == 0 || d.hasNothingToTell() {
		return errors.New(lost)
	}
	d.takeStock(lost)
	d.parting = nil

	deadline := awake.Now().Add(wait)
	for awake.Now().Before(deadline) {
		c, err := redial(d.path)
		if err == nil {
			return d.takeUp(c)
		}
		if errors.As(err, new(refusal)) {
			return fmt.Errorf("%s, and its successor does not accept this client: %w", lost, err)
		}

		d.endGivenUp(lost)
		if d.hasNothingToTell() || d.impatient.Load() {
			return errors.New(lost)
		}
		time.Sleep(redialPause)
	}
	return fmt.Errorf("%s, and was not back within %v", lost, wait)
}

func redial(path string) (*connection, error) {
	ctx, cancel := context.WithTimeout(context.Background(), redialTimeout)
	defer cancel()
	c, err := find(ctx, path)
	if err != nil {
		return nil, err
	}
	return c, c.greet(ctx)
}

// hasNothingToTell reports whether the connection is being closed, and is in no group that a daemon must hear it leave.
func (d *Daemon) hasNothingToTell() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.cause != nil && len(d.groups) == 0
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
	for _, g := range d.openGroups() {
		g.record.Ended = g.collectives
		if !d.leftAtRest(g) || slices.Contains(d.parting.Doubtful, int64(g.id)) {
			g.doubtful = maps.Clone(g.sent)
		}
	}

	for _, op := range d.pending() {
		begun := d.mayHaveBegun(op)
		if op.collective != nil {
			op.group.noteInterrupted(op.collective.number, begun)
		}
		if begun {
			d.finish(op, &failure{ErrDaemon, lost + " while this was under way"})
		}
		op.posted = false
	}
}

// leftAtRest reports whether the last daemon said that nothing which is pending in the group had begun.
func (d *Daemon) leftAtRest(g *Group) bool {
	return d.parting != nil && !slices.Contains(d.parting.Unfinished, int64(g.id))
}

// mayHaveBegun reports whether the last daemon may have done some of an operation, which the next cannot do again.
func (d *Daemon) mayHaveBegun(op *operation) bool {
	switch op.request.(type) {
	case proto.Send, proto.Join, proto.Store, proto.Move:
		return false
	case proto.Recv:
		// A match that this client has not heard of does no harm. The message is offered again, or its sender is cut off.
		return op.receive.matched
	case proto.Collective:
		return op.posted && op.collective.work != nil && !d.leftAtRest(op.group)
	default:
		return true
	}
}

// noteInterrupted records a collective that the last daemon did not end.
func (g *Group) noteInterrupted(number uint64, begun bool) {
	g.record.Ended = min(g.record.Ended, number-1)
	if begun {
		g.record.Written = max(g.record.Written, number)
	}
}

func (d *Daemon) openGroups() []*Group {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Values(d.groups))
}

// endGivenUp ends the operations that were cancelled with no daemon to confirm it.
func (d *Daemon) endGivenUp(lost string) {
	for _, op := range d.pending() {
		d.mu.Lock()
		code := op.givenUp
		d.mu.Unlock()
		if code == proto.OK {
			continue
		}

		text := lost + ", and is not back yet"
		send, isSend := op.request.(proto.Send)
		if isSend && send.Seq <= op.group.doubtful[send.Dst] {
			text = lost + ", so whether the message arrived is not known"
		}
		d.done(op, proto.Done{Code: code, Text: text})
	}
}

// takeUp tells a new daemon all that the last one knew.
func (d *Daemon) takeUp(c *connection) error {
	d.writing.Lock()
	defer d.writing.Unlock()
	d.adopt(c)
	d.endGivenUp("the daemon has restarted")
	d.remap()

	closing := d.ending() != nil
	told := map[*Group]uint64{} // for each group that goes on, the last collective of which the daemon knows
	for _, g := range d.openGroups() {
		g.left = g.left || closing // which spares the other ranks the wait for it
		d.writeLocked(nil, proto.Resume{Group: g.id, GroupRecord: g.currentRecord()})
		if !g.left {
			told[g] = g.record.Ended
		}
	}
	if closing {
		return errors.New("the connection was closed")
	}
	d.postAgain(told)
	return nil
}

// remap shares this client's own memory with a new daemon. Tensors are shared when they are next placed.
func (d *Daemon) remap() {
	for use := range d.staging {
		d.mapStaging(use)
	}
	d.mapBounce()
	d.remapWorkAreas()
	d.forgetShared()
}

// postAgain posts what is pending, in its first order, and abstains from each collective that has ended in between.
// Each payload is placed anew, since this daemon may allow fewer regions than the last.
func (d *Daemon) postAgain(told map[*Group]uint64) {
	for _, op := range d.pending() {
		last, goesOn := told[op.group]
		if goesOn && op.collective != nil {
			op.group.abstainBetween(last, op.collective.number)
			told[op.group] = op.collective.number
		}
		d.unplace(op)
		d.post(op)
	}
	for g, last := range told {
		g.abstainBetween(last, g.collectives+1)
	}
}

// abstainBetween needs Daemon.writing.
func (g *Group) abstainBetween(after, before uint64) {
	for number := after + 1; number < before; number++ {
		g.daemon.writeLocked(nil, proto.Abstain{Group: g.id, Seq: number, Reason: "it was given up while its daemon restarted"})
	}
}

// currentRecord needs Daemon.writing.
func (g *Group) currentRecord() proto.GroupRecord {
	record := g.record
	record.Left = g.left
	record.Gone = slices.Collect(maps.Values(g.gone))
	for rank := range g.nodes {
		peer := proto.PeerRecord{Rank: rank, Matched: g.matched[rank], Doubtful: g.doubtful[rank]}
		if peer.Matched > 0 || peer.Doubtful > 0 {
			record.Peers = append(record.Peers, peer)
		}
	}
	return record
}

func (d *Daemon) noteGone(f proto.Gone) {
	d.mu.Lock()
	defer d.mu.Unlock()
	g := d.groups[f.Group]
	if f.Rank == proto.OwnRank {
		delete(d.groups, f.Group)
	} else if g != nil {
		g.gone[f.Rank] = f.Departure
	}
}
