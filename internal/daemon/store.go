package daemon

import (
	"cmp"
	"fmt"
	"time"

	"p2pd/internal/headroom"
	"p2pd/internal/weights"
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
		Tracker: d.observer.Tracker,
	}
	config.AwaitsPeers = d.awaitsPeers()
	return weights.New(config, storeNetwork{d.links, d}, d.peers, d.flows)
}

// awaitsPeers tells whether other nodes may join this one again after a restart, which they do if its port is the same.
// The first node of a cluster has no seed, and depends on that. A job's own daemon remembers its peers.
func (d *Daemon) awaitsPeers() bool {
	return d.socket.mayHaveHadPeers && d.config.GossipPort != 0 && !d.config.Private
}

// storeNetwork is the store's view of the cluster.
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
		converted = append(converted, weights.Member{Name: m.Name, Incarnation: m.Incarnation, Clock: m.Clock(), Site: m.Site, Vicinity: m.Vicinity})
	}
	return converted
}

func (n storeNetwork) Unmet() error { return n.daemon.unmet() }

// unmet returns an error while there may be nodes that this one has yet to hear of.
func (d *Daemon) unmet() error {
	if err := d.cluster.Unmet(); err != nil {
		return err
	}
	if d.awaitsPeers() && time.Since(d.started) < weights.MeetingTime {
		return fmt.Errorf("node %q has just started, and nodes that knew it before may be about to join it", d.config.Name)
	}
	return nil
}
