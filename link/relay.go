package link

import (
	"context"
	"errors"
)

var errNoRelay = errors.New("this node does not relay")

// relayRoutes needs the peer's lock.
func (e *Endpoint) relayRoutes(*peer) []route { return nil }

// relaysTried reports whether the search for a relay is over. It needs the peer's lock.
func (b *bundle) relaysTried() bool { return true }

// dialRelayed returns a socket that leads to r.peer through r.relay.
func (e *Endpoint) dialRelayed(context.Context, route) (*tcpConn, error) { return nil, errNoRelay }

// admitLeg runs before the answer to a leg's hello. socketOf gives the taker its bare socket.
func (e *Endpoint) admitLeg(context.Context, hello) (taker, error) { return nil, errNoRelay }
