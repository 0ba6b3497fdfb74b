package daemon

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/collective"
	"p2pd/internal/proto"
)

// maxCause keeps the departures of the largest group within one control message.
const maxCause = 200

// party is a group as one node has it, and what lets that outlive a daemon. Daemon.mu guards it.
type party struct {
	daemon  *Daemon
	epoch   uint64
	roster  []string
	members map[int]*member
	gone    map[int]proto.Departure
	nodes   map[string]*partner // this one included

	resuming bool // some of this node's ranks have yet to come back
	frozen   bool
	parted   bool
}

// partner is one node of a party.
type partner struct {
	ranks int // that have not gone

	away   *awake.Timer // it is draining or lost, and has until then to be back
	lost   bool         // its daemon has gone, and has not synced since
	halts  bool         // collectives wait for its thaw
	asking bool         // a timer will repeat the sync
	owed   bool         // it waits for this node's
	synced uint64       // the run with which this node has synced
	paused *notice      // its last answer to this node's pause
}

func (d *Daemon) partyOf(epoch uint64, roster []string) *party {
	p := d.parties[epoch]
	if p == nil {
		p = &party{daemon: d, epoch: epoch, roster: roster, members: map[int]*member{}, gone: map[int]proto.Departure{}, nodes: map[string]*partner{}}
		for _, node := range roster {
			if p.nodes[node] == nil {
				p.nodes[node] = &partner{}
			}
			p.nodes[node].ranks++
		}
		d.parties[epoch] = p
	}
	return p
}

// collectives calls f with any one rank, since they all share the node's state.
func (p *party) collectives(f func(*collective.Rank)) {
	for _, m := range p.members {
		f(m.part)
		return
	}
}

func (p *party) position() (position collective.Position) {
	p.collectives(func(r *collective.Rank) { position = r.Position() })
	return position
}

// patience is the longest that a client waits for its daemon, or a node for another.
func (d *Daemon) patience() time.Duration { return max(d.config.RestartWait, d.config.Grace) }

// await gives a node so long from now to be back.
func (p *party) await(node string, wait time.Duration) {
	n := p.nodes[node]
	if n.ranks == 0 || len(p.members) == 0 {
		return
	}
	p.expect(node, nil)
	var timer *awake.Timer
	timer = p.daemon.after(wait, func() {
		if n.away == timer {
			cause := "was lost with its node: it was not back within %v of its daemon's end"
			if node == p.daemon.config.Name {
				cause = "has not come back within %v of its daemon's restart: it has probably exited"
			}
			p.dropNode(node, fmt.Sprintf(cause, wait))
		}
	})
	p.expect(node, timer)
	n.halts = true
}

func (p *party) expect(node string, until *awake.Timer) {
	n := p.nodes[node]
	if n.away != nil {
		n.away.Stop()
	}
	n.away = until
	for _, m := range p.members {
		m.seat.Await(node, until != nil)
	}
}

// lose may be repeated.
func (p *party) lose(node string, orderly bool) {
	n := p.nodes[node]
	n.lost, n.owed, n.synced, n.paused = true, false, 0, nil
	for _, m := range p.members {
		m.rank.Lose(node, orderly)
	}
	p.collectives(func(r *collective.Rank) { r.Lose(node) })
}

// dropNode spares this node's ranks that are here.
func (p *party) dropNode(node, cause string) {
	for rank, holder := range p.roster {
		if holder == node && p.members[rank] == nil {
			p.drop(proto.Departure{Rank: rank, Cause: cause})
		}
	}
}

func (p *party) drop(gone proto.Departure) {
	p.noteGone(gone)
	for _, m := range p.members {
		m.seat.Drop(gone.Rank, gone.Cause, gone.Orderly)
	}
	p.settle()
}

// noteGone may be repeated. It is called from within rendezvous, so it must not call that.
func (p *party) noteGone(gone proto.Departure) {
	if _, known := p.gone[gone.Rank]; known || gone.Rank < 0 || gone.Rank >= len(p.roster) {
		return
	}
	n := p.nodes[p.roster[gone.Rank]]
	if n.lost {
		p.collectives(func(r *collective.Rank) { r.Forsake(gone.Rank, gone.Cause) })
	}
	gone.Cause = gone.Cause[:min(len(gone.Cause), maxCause)]
	p.gone[gone.Rank] = gone
	if n.ranks--; n.ranks == 0 && n.away != nil {
		n.away.Stop()
		n.away = nil
	}
}

func (p *party) departures() []proto.Departure { return slices.Collect(maps.Values(p.gone)) }

// settle follows anything that may have let the party go on.
func (p *party) settle() {
	d := p.daemon
	if p.resuming && len(p.members) > 0 && len(p.members) >= p.nodes[d.config.Name].ranks {
		p.complete()
	}
	inTouch, frozen := !p.resuming && !d.draining, p.resuming || d.draining
	for _, n := range p.nodes {
		if n.ranks > 0 {
			inTouch, frozen = inTouch && !n.lost, frozen || n.halts
		}
	}
	for node, n := range p.nodes {
		if inTouch && n.owed {
			n.owed = false
			p.tell(node, notice{Kind: "thaw"})
		}
	}
	if frozen != p.frozen {
		p.frozen = frozen
		p.collectives(func(r *collective.Rank) { r.Freeze(frozen) })
	}
}

// maxEmptyParties bounds the groups that are remembered after this node's last rank has left them.
const maxEmptyParties = 4096

// leave keeps an empty party for a while: a node that is away may still come to ask what became of its ranks.
func (p *party) leave(m *member, gone proto.Departure) {
	d := p.daemon
	delete(p.members, gone.Rank)
	if p.noteGone(gone); len(p.members) > 0 {
		p.settle()
		return
	}
	for node := range p.nodes {
		p.expect(node, nil)
	}
	if p.frozen = false; !m.formed {
		delete(d.parties, p.epoch)
		return
	}
	now := awake.Now()
	d.emptied.Push(emptied{p, now})
	for d.emptied.Len() > maxEmptyParties || now.Sub(d.emptied.At(0).at) > d.patience() {
		if old := d.emptied.Pop().party; len(old.members) == 0 && d.parties[old.epoch] == old {
			delete(d.parties, old.epoch)
		}
	}
}

type emptied struct {
	party *party
	at    time.Time
}
