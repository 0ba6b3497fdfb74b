package link

import "p2pd/internal/stripe"

// Crossing is one copy of a chunk on one link, as [Config.Trace] is told of it. The Trip has its Key, Size and Attempt,
// whether it was Resent and whether it Counted, and when it was Put, Assigned to the link, Begun and Ended.
// Those times leave out any for which the process was paused.
type Crossing struct {
	stripe.Trip
	Peer      string
	Tag       int
	Role      Role
	Transport Transport
	// Interface is empty on an incoming link.
	Interface string
}

// trace needs the peer's lock.
func (l *link) trace(trip stripe.Trip) {
	if tell := l.bundle.endpoint.config.Trace; tell != nil {
		crossing := Crossing{Trip: trip, Peer: l.bundle.peer.name, Tag: l.tag, Role: l.role, Transport: l.transport}
		if l.path != nil {
			crossing.Interface = l.path.nic
		}
		tell(crossing)
	}
}
