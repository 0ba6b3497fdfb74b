package daemon

import (
	"cmp"
	"fmt"
	"time"

	"p2pd/internal/flow"
	"p2pd/internal/headroom"
	"p2pd/internal/proto"
	"p2pd/internal/weights"
	"p2pd/internal/wire"
	"p2pd/link"
	"p2pd/rendezvous"
)

func (d *Daemon) newStore() *weights.Store {
	config := weights.Config{
		Node:    d.config.Name,
		Limit:   cmp.Or(d.config.StoreLimit, headroom.Memory()/100*DefaultStoreShare),
		Keep:    cmp.Or(d.config.StoreKeep, DefaultStoreKeep),
		Age:     cmp.Or(d.config.StoreAge, DefaultStoreAge),
		Grace:   d.config.Grace,
		Private: d.config.Private,
		Socket:  d.config.Socket,
		Log:     d.config.Log,
		Count:   d.observer.Count,
	}
	d.flows = flow.New(pieceNetwork{d.links}, firstPieceFlow+uint64(d.started.UnixMicro()))
	return weights.New(config, storeNetwork{d.links, d}, d.peers, d.flows)
}

// storeNetwork is the store's view of the cluster. It never takes d.mu, which comes before the store's lock.
type storeNetwork struct {
	*link.Endpoint
	daemon *Daemon
}

func (n storeNetwork) Members() (live, lost []weights.Member) {
	liveMembers, lostMembers := n.daemon.cluster.Members()
	return storeMembers(liveMembers), storeMembers(lostMembers)
}

func storeMembers(members []rendezvous.Member) (converted []weights.Member) {
	for _, m := range members {
		converted = append(converted, weights.Member{Name: m.Name, Incarnation: m.Incarnation, Clock: m.Clock()})
	}
	return converted
}

func (n storeNetwork) Unmet() error {
	d := n.daemon
	if err := d.cluster.Unmet(); err != nil {
		return err
	}
	// The first node of a cluster needs no seed. After a restart the others join it again, if its port is the same.
	awaitsOthers := d.socket.mayHaveHadPeers && d.config.GossipPort != 0 && !d.config.Private
	if awaitsOthers && time.Since(d.started) < weights.MeetingTime {
		return fmt.Errorf("node %q has just started, and nodes that knew it before may be about to join it", d.config.Name)
	}
	return nil
}

// firstPieceFlow starts a range of flow numbers between those of packages transfer and collective.
const firstPieceFlow = 1 << 61

func isPiece(key link.Key) bool { return key.Flow/firstPieceFlow == 1 }

// pieceNetwork carries the store's flows, under a service of their own.
type pieceNetwork struct{ *link.Endpoint }

func (n pieceNetwork) Send(node string, msg []byte) {
	n.Endpoint.Send(node, append([]byte{forStore}, msg[1:]...))
}

func (s *session) useStore(f proto.Store) {
	request := s.weights.Request(f)
	s.slow.start(f.Op, request.Run, request.End)
}

// move copies outside the lock. It is short, so nothing cancels it, and the session cannot end meanwhile.
func (s *session) move(r *wire.Reader) error {
	var f proto.Move
	f.Parse(r)
	var slot []byte
	err := s.locked(r, func() error {
		work := s.regions.Work(f.Region)
		if work == nil || f.Slot < 0 || f.Length <= 0 || f.Length > int64(len(work.Memory))-f.Slot {
			return fmt.Errorf("%d bytes at offset %d are outside work area %d", f.Length, f.Slot, f.Region)
		}
		slot = work.Memory[f.Slot:][:f.Length]
		return nil
	})
	if err != nil {
		return err
	}

	done, err := s.weights.Move(f, slot)
	if err != nil {
		return err
	}
	s.daemon.mu.Lock()
	defer s.daemon.unlock()
	queue(s, done)
	return nil
}
