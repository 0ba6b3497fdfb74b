package link

// The outer address of a node's NAT is known only to its peers. No path depends on it, since a NAT lets nothing in there
// unasked. But it is what the operator must advertise after forwarding a port, so status and the doctor show it.

import "net/netip"

// Outside returns the address at which a peer last saw this node, if a NAT had translated it. Otherwise it is invalid.
func (e *Endpoint) Outside() netip.Addr {
	outside, _ := e.outside.Load().(netip.Addr)
	return outside
}

// outsideOf compares the ends of one socket, as each of its holders sees them. It is invalid unless a NAT is in front
// of the dialler. A connection from loopback has come through a tunnel.
func outsideOf(dialler, acceptor []netip.AddrPort) netip.Addr {
	const local, remote = 0, 1
	if len(dialler) <= remote || len(acceptor) <= remote {
		return netip.Addr{}
	}
	seen := acceptor[remote].Addr()
	if seen == dialler[local].Addr() || seen.IsLoopback() || dialler[remote].Addr().IsLoopback() {
		return netip.Addr{}
	}
	return seen
}

// learnOwnOutside takes the answer on a socket that this node has dialled.
func (e *Endpoint) learnOwnOutside(c conn, reply hello) {
	socket := socketOf(c)
	if socket == nil {
		return
	}
	outside := outsideOf(socket.ends(), reply.ends)
	if outside.IsValid() {
		e.outside.Store(outside)
	}
}

// learnPeersOutside takes the hello of an inbound connection, and returns the ends to answer with.
func (e *Endpoint) learnPeersOutside(c conn, h hello) (ends []netip.AddrPort, moved bool) {
	socket := socketOf(c)
	if socket == nil || kindOf(h.reverse, h.relay) != Direct {
		return nil, false
	}
	ends = socket.ends()
	outside := outsideOf(h.ends, ends)
	p := e.findPeer(h.node)
	if p != nil && outside.IsValid() {
		p.mu.Lock()
		defer p.mu.Unlock()
		moved = p.outside.IsValid() && p.outside != outside
		p.outside = outside
	}
	return ends, moved
}
