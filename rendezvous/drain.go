package rendezvous

// A node that will restart first finishes what has begun in each group, so that its clients can post the rest again:
//
//	pause   from that node, again and again: start nothing new with me
//	paused  this is how far I have come, and what I am still receiving from you
//	parted  all that had begun is over, and I am going
//
// The way back, in resume.go, does not depend on this. After a crash it only finds more that must fail.

import (
	"errors"
	"syscall"
	"time"
)

const (
	// A draining group asks its peers every minPoll, or less often if that would be more than one for each pollSpacing.
	minPoll, pollSpacing = 10 * time.Millisecond, 200 * time.Microsecond
	// repeatPoll is when a peer that has not answered is asked again. It may have had no rank back yet.
	repeatPoll = 500 * time.Millisecond
)

// progress is a peer's answer to a pause.
type progress struct {
	position  Position
	receiving int
}

// Drain starts to bring every group to rest, for good. Claims that wait are withdrawn and never answered,
// so that their clients make them again. A group that is about to start does so first.
func (gs *Groups) Drain(now time.Time) {
	gs.now = now
	if gs.draining.Swap(true) {
		return
	}
	for _, c := range inOrder(gs.claimants) {
		for _, r := range inOrder(c.ranks) {
			if r.State() == Claiming {
				c.remove(r)
			}
		}
	}
	for _, g := range inOrder(gs.groups) {
		switch g.state {
		case Running:
			g.drain()
		case Resuming:
			g.part()
		}
	}
}

// Draining reports whether Drain has been called.
func (gs *Groups) Draining() bool { return gs.draining.Load() }

// Unfinished returns how many groups may have something under way.
func (gs *Groups) Unfinished() (count int) {
	for _, g := range gs.groups {
		if len(g.ranks) > 0 && !g.state.AtRest() {
			count++
		}
	}
	return count
}

// AtRest reports whether nothing has begun that has not ended, and nothing will. The client may then post again all that is pending.
func (s State) AtRest() bool { return s == Drained || s == Resuming }

func (g *group) drain() {
	g.state = Draining
	for _, r := range g.ranks {
		r.path.Messages.Freeze()
	}
	g.freeze(true)
	g.pollPeers()
}

func (g *group) pollPeers() {
	gs := g.groups
	for number := range g.peers {
		p := &g.peers[number]
		if p.gone() {
			continue
		}
		// A daemon that has crashed will answer no pause.
		if p.state != peerAway && p != g.self && gs.hasNoDaemon(p.node) {
			g.lose(p, gs.patience(), false)
		}
		if gs.now.Sub(p.polled) >= repeatPoll {
			p.polled = gs.now
			g.tell(p, message{kind: kindPause, wait: gs.config.RestartWait})
		}
	}

	if g.allIsOver() {
		g.state = Drained
		g.part()
		return
	}
	g.poll = gs.after(max(minPoll, time.Duration(len(g.peers))*pollSpacing), g.pollPeers)
}

// hasNoDaemon reports whether a node's host says that nothing listens there.
func (gs *Groups) hasNoDaemon(node string) bool {
	return errors.Is(gs.network.Unreachable(node), syscall.ECONNREFUSED)
}

// allIsOver reports whether no message to or from this node is matched, and no collective can be under way anywhere.
func (g *group) allIsOver() bool {
	own := g.position()
	agreeable, open := own.Announced, own.Open
	for number := range g.peers {
		p := &g.peers[number]
		for _, r := range g.ranks {
			if r.path.Messages.Receiving(p.node) > 0 {
				return false
			}
		}

		// No node can agree on a collective that one of them has not announced. One that is away has announced nothing that is open.
		switch {
		case p.gone():
		case p.state == peerAway:
			agreeable = 0
		case p.paused == nil || p.paused.receiving > 0:
			return false
		default:
			agreeable = min(agreeable, p.paused.position.Announced)
			open = min(open, p.paused.position.Open)
		}
	}
	return open > agreeable
}

func (g *group) part() {
	g.tellPeers(message{kind: kindParted, wait: g.groups.config.RestartWait})
}

// tellPeers tells every other node that has not gone.
func (g *group) tellPeers(m message) {
	for number := range g.peers {
		p := &g.peers[number]
		if p != g.self && !p.gone() {
			g.tell(p, m)
		}
	}
}

func (g *group) heardPause(p *peer, wait time.Duration) {
	if len(g.ranks) == 0 {
		// Its drain must not wait for the news to come round.
		g.sendNews(p, func(*departure) bool { return true })
		return
	}
	if p != g.self && !p.gone() {
		g.await(p, wait)
		if p.state != peerAway {
			g.setState(p, peerDraining)
		}
	}

	// The answer must be final, so the collectives stop before it is read.
	g.settle()
	answer := message{kind: kindPaused, position: g.position()}
	for _, r := range g.ranks {
		answer.receiving += r.path.Messages.Pause(p.node)
	}
	g.tell(p, answer)
}
