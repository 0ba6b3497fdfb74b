package daemon

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"p2pd/internal/collective"
	"p2pd/internal/proto"
	"p2pd/link"
	"p2pd/rendezvous"
)

// syncInterval is how often a node that was lost is asked whether it has the group.
const syncInterval = time.Second

// resume gives a client back a rank that it had with this node's last daemon. If it cannot, the rank's operations say why.
func (s *session) resume(f proto.Resume) error {
	var record proto.GroupRecord
	if err := json.Unmarshal([]byte(f.State), &record); err != nil {
		return fmt.Errorf("the record of a group is malformed: %w", err)
	}
	if s.members[f.Group] != nil || len(s.members)+len(s.unresumed) >= maxGroups {
		return fmt.Errorf("group %d is open already, or the client is in %d groups", f.Group, maxGroups)
	}
	if err := s.reseat(f.Group, record); err != nil {
		s.unresumed[f.Group] = "the rank could not be taken up after its daemon's restart: " + err.Error()
	}
	if record.Left {
		s.leave(proto.Leave{Group: f.Group})
	}
	return nil
}

func (s *session) reseat(number uint64, record proto.GroupRecord) (err error) {
	d := s.daemon
	earlier := d.parties[record.Epoch]
	if earlier != nil {
		if gone, known := earlier.gone[record.Rank]; known {
			return fmt.Errorf("it %s", gone.Cause)
		}
		if !earlier.resuming || !slices.Equal(earlier.roster, record.Nodes) {
			return errors.New("the group has gone on without it")
		}
	}
	m := &member{session: s, op: number, formed: true}
	m.claim = rendezvous.Claim{Group: record.Name, Token: record.Token, Rank: record.Rank, Size: len(record.Nodes), Nonce: string(record.Nonce), At: time.Now()}
	if m.seat, err = d.groups.Resume(m.claim, record.Epoch, record.Attempt, record.Nodes, m); err != nil {
		return err
	}
	s.members[number] = m
	m.rank.Resume(record.Peers)
	m.part.Resume(record.Ended, record.Written)
	p := m.party
	p.resuming = true
	for node, n := range p.nodes {
		switch n.lost = node != d.config.Name; {
		case n.away != nil || n.ranks == 0:
		case n.lost:
			p.await(node, d.patience()+d.config.Grace)
			p.tell(node, notice{Kind: "back", Wait: d.config.Grace + dialPatience})
		default:
			p.await(node, d.config.Grace)
		}
		m.seat.Await(node, true)
	}
	for _, gone := range slices.Concat(p.departures(), record.Gone) {
		if gone.Cut {
			m.rank.Cut(gone.Rank, gone.Cause)
		} else if gone.Rank != record.Rank {
			p.drop(gone)
		}
	}
	p.settle()
	return nil
}

// complete follows the return of this node's last rank.
func (p *party) complete() {
	self := p.daemon.config.Name
	p.resuming, p.nodes[self].halts, p.frozen = false, false, true
	p.expect(self, nil)
	p.collectives(func(r *collective.Rank) {
		r.Freeze(true)
		r.Complete()
	})
	for _, m := range p.members {
		m.rank.Rejoin(self)
	}
	for node, n := range p.nodes {
		if node != self && n.ranks > 0 {
			p.sync(node)
		}
	}
}

// canSync is false while a rank may still resume, even if those that have are gone again.
func (p *party) canSync() bool {
	return p.nodes[p.daemon.config.Name].ranks == 0 || !p.resuming && !p.daemon.draining
}

// sync asks again until the node answers, since one that has just started does not know whether a client will bring it this group.
func (p *party) sync(node string) {
	d, n := p.daemon, p.nodes[node]
	if p.canSync() {
		p.tell(node, notice{Kind: "sync", Run: d.incarnation, Position: p.position(), Gone: p.departures()})
	}
	if !n.asking {
		n.asking = true
		d.after(syncInterval, func() {
			if n.asking = false; n.lost && n.away != nil && !d.stopped() {
				p.sync(node)
			}
		})
	}
}

func (p *party) heardSync(node string, heard notice) {
	d, n := p.daemon, p.nodes[node]
	if n.synced == heard.Run || p.parted {
		return
	}
	if !n.lost && len(p.members) > 0 { // there was no link to fail when it restarted
		p.await(node, d.patience())
		p.lose(node, false)
	}
	for _, gone := range heard.Gone {
		if p.members[gone.Rank] != nil {
			p.dropNode(node, "had given this node up: for it, this rank "+gone.Cause)
		} else {
			p.drop(gone)
		}
	}
	if !p.canSync() {
		return // this node's own sync comes later, and is answered
	}
	n.synced = heard.Run
	if p.sync(node); n.ranks == 0 || len(p.members) == 0 {
		return
	}
	n.lost, n.owed = false, true
	p.expect(node, nil)
	for _, m := range p.members {
		m.rank.Rejoin(node)
	}
	p.collectives(func(r *collective.Rank) { r.Rejoin(node, heard.Position.Settled) })
}

// awaitRestart keeps the ranks of a node whose bundle has failed, if it is expected back or is back already.
func (d *Daemon) awaitRestart(node string, cause error) {
	for _, p := range d.parties {
		n := p.nodes[node]
		if n == nil || n.ranks == 0 || len(p.members) == 0 {
			continue
		}
		if n.away == nil && errors.Is(cause, link.ErrRestarted) {
			p.await(node, d.config.Grace)
		}
		if n.away != nil {
			p.lose(node, false)
			p.settle()
			d.links.Watch(node, true)
			p.sync(node) // which also opens a link, from which a node with no seeds learns of this one
		}
	}
}

// restarting says why a node is being waited for, if it is.
func (d *Daemon) restarting(node string) error {
	if d.draining && node == d.config.Name {
		return errors.New("restarting")
	}
	for _, p := range d.parties {
		if n := p.nodes[node]; n != nil && n.away != nil {
			return errors.New("restarting, or its ranks have yet to come back from that")
		}
	}
	return nil
}
