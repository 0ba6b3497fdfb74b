package daemon

import (
	"context"
	"errors"
	"syscall"
	"time"

	"p2pd/internal/proto"
)

// drainPoll is how often a draining daemon asks the others whether all that had begun is over.
const drainPoll = 10 * time.Millisecond

// maxDrainBacklog keeps those questions off a control stream that is not keeping up.
const maxDrainBacklog = 16 << 20

// dialPatience allows for opening a control link across the world.
const dialPatience = 3 * time.Second

var errRestarting = errors.New("the daemon is restarting")

// Drain is Close for a daemon that will be back: its clients and its peers wait for that, and their groups go on.
// Operations that have begun get until ctx ends to finish. It returns how many groups had some that did not.
func (d *Daemon) Drain(ctx context.Context) (unfinished int) {
	defer d.Close()
	if d.config.Private || d.config.RestartWait == 0 {
		return 0
	}
	d.socket.listener.Close()
	for polls := time.Tick(drainPoll); ; {
		d.mu.Lock()
		d.draining, unfinished = true, 0
		for s := range d.sessions {
			s.withdrawClaims()
		}
		for _, p := range d.parties {
			if len(p.members) > 0 && !p.drain() {
				unfinished++
			}
		}
		if unfinished == 0 || ctx.Err() != nil {
			d.handBack()
			d.unlock()
			return unfinished
		}
		d.unlock()
		select {
		case <-polls:
		case <-ctx.Done():
		}
	}
}

// withdrawClaims leaves the joins unanswered, so that the client makes them again. A claim that is placed is about to form.
func (s *session) withdrawClaims() {
	for _, m := range s.members {
		if m.rank == nil {
			m.leave("", true, "")
		}
	}
}

// drain takes one more step, and reports whether the party has parted.
func (p *party) drain() bool {
	d := p.daemon
	if p.parted {
		return true
	}
	over := true
	for _, m := range p.members {
		m.rank.Freeze()
		over = over && m.formed
	}
	for node, n := range p.nodes {
		if !n.lost && n.ranks > 0 && errors.Is(d.links.Unreachable(node), syscall.ECONNREFUSED) { // it has crashed, and will answer no pause
			p.await(node, d.patience())
			p.lose(node, false)
		}
	}
	p.settle()
	// No node can agree on a collective that one of them has not announced. One that is lost has announced nothing that is open.
	own := p.position()
	agreeable, open := own.Announced, own.Open
	for node, n := range p.nodes {
		for _, m := range p.members {
			over = over && m.rank.Receiving(node) == 0
		}
		switch {
		case n.ranks == 0:
			continue
		case n.lost || p.resuming:
			agreeable = 0
		case n.paused == nil:
			over = false
		default:
			over, agreeable, open = over && n.paused.Busy == 0, min(agreeable, n.paused.Position.Announced), min(open, n.paused.Position.Open)
		}
		if d.via(node).Backlog(node) < maxDrainBacklog {
			p.tell(node, notice{Kind: "pause", Wait: d.config.RestartWait})
		}
	}
	if p.parted = over && open > agreeable; p.parted {
		for node, n := range p.nodes {
			if n.ranks > 0 && node != d.config.Name {
				p.tell(node, notice{Kind: "parted", Wait: d.config.RestartWait})
			}
		}
	}
	return p.parted
}

func (p *party) heardPause(node string, wait time.Duration) {
	if len(p.members) == 0 {
		return
	}
	if node != p.daemon.config.Name {
		p.await(node, wait)
	}
	p.settle()
	answer := notice{Kind: "paused", Position: p.position()}
	for _, m := range p.members {
		answer.Busy += m.rank.Pause(node)
	}
	p.tell(node, answer)
}

// handBack is the last that clients and peers hear. What is left ends as the sessions do, but only here.
func (d *Daemon) handBack() {
	for s := range d.sessions {
		parting := proto.Parting{WaitMilliseconds: d.config.RestartWait.Milliseconds()}
		for _, m := range s.members {
			if m.formed && !m.party.parted {
				parting.Unfinished = append(parting.Unfinished, int64(m.op))
			} else if m.formed && m.rank.HasDoubts() {
				parting.Doubtful = append(parting.Doubtful, int64(m.op))
			}
		}
		queue(s, parting)
		s.interrupt(errRestarting)
	}
	d.silent = true
}
