package daemon

// A job's own daemon has no seeds and no fixed ports. It leaves a note, by which its successor takes its place.

import (
	"errors"
	"os"
	"slices"
	"syscall"

	"p2pd/internal/handover"
	"p2pd/rendezvous"
)

// predecessor is the zero value if there was none.
func (c Config) predecessor() handover.Self {
	if c.Note == nil {
		return handover.Self{}
	}
	return c.Note.Self()
}

// takePort opens the port that is set. If none is, it opens the predecessor's, or else the first spare that is free, or else any.
func takePort(set, predecessors uint16, spares []uint16, open func(port uint16) error) error {
	if set != 0 || predecessors == 0 {
		return open(set)
	}
	for _, port := range append([]uint16{predecessors}, spares...) {
		err := open(port)
		if !errors.Is(err, syscall.EADDRINUSE) {
			return err
		}
	}
	return open(0)
}

func (c Config) remembered() (members []rendezvous.Member) {
	if c.Note == nil {
		return nil
	}
	for _, peer := range c.Note.Peers() {
		m := rendezvous.Member{Name: peer.Name}
		for _, a := range slices.Concat(peer.Entrances, peer.Addresses) {
			m.Addresses = append(m.Addresses, rendezvous.Address(a))
		}
		members = append(members, m)
	}
	return members
}

// updateNote is called by one goroutine at a time, and first before any client is let in.
func (d *Daemon) updateNote(live []rendezvous.Member) {
	note := d.config.Note
	if note == nil {
		return
	}

	self := handover.Self{Name: d.config.Name}
	self.Folder, _ = os.Getwd() // If it has been removed, no setting can depend on it.
	self.LinkPort, self.GossipPort, self.HTTPPort = d.Ports()
	err := note.SetSelf(self)

	for _, m := range live {
		peer := handover.Peer{Name: m.Name, Addresses: forNote(m.Addresses), Entrances: forNote(d.cluster.Entrances(m.Name))}
		if m.Name != d.config.Name && err == nil {
			err = note.SetPeer(peer)
		}
	}
	if err != nil {
		d.warnings.Warn("after a restart, this node may not find all of its peers", "cause", err)
	}
}

func forNote(addresses []rendezvous.Address) (converted []handover.Address) {
	for _, a := range addresses {
		converted = append(converted, handover.Address(a))
	}
	return converted
}
