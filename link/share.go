package link

// The link port also takes gossip, and the gossip port links, so that a node needs only one of them open.

import (
	"errors"
	"io"
	"net"

	"p2pd/internal/ports"
)

// errGossip stands in for the hello of a connection that is meant for gossip.
var errGossip = errors.New("it speaks gossip")

// Adopt takes over a TCP connection that has come to another port of this node. Before Start it closes it.
func (e *Endpoint) Adopt(socket net.Conn) {
	if !e.started.Load() || e.ctx.Err() != nil {
		socket.Close()
		return
	}
	tcp, err := newTCPConn(socket)
	if err == nil {
		e.acceptSocket(tcp)
	}
}

// sniff waits for a connection's first byte, and returns nil if a handshake should follow.
// A dial that is called off just as it connects sends none.
func (e *Endpoint) sniff(tcp *tcpConn) error {
	protocol, err := ports.Sniff(tcp.socket)
	switch {
	case errors.Is(err, io.EOF):
		return errWithdrawn
	case protocol == ports.Gossip && e.config.Gossip != nil:
		return errGossip
	}
	return err
}

// passToGossip is a taker.
func (e *Endpoint) passToGossip(c conn) {
	if c != nil {
		e.config.Gossip(socketOf(c).socket)
	}
}
