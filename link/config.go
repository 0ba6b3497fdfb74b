package link

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"time"

	"p2pd/internal/netif"
	"p2pd/internal/stripe"
)

// Transport is a kind of link.
type Transport string

// The transports. An endpoint accepts both, whichever it dials.
const (
	TCP  Transport = "tcp"
	QUIC Transport = "quic"
)

const (
	defaultGrace = 30 * time.Second
	defaultIdle  = 30 * time.Second

	// handshakeTimeout allows for three round trips across the world, with losses.
	handshakeTimeout = 5 * time.Second
	// connectTimeout allows for one lost SYN, and is short so that a healed path is soon tried afresh.
	connectTimeout = 2 * time.Second
	// maxHandshakes bounds inbound connections that have not yet said hello and, apart from those, QUIC's own handshakes.
	maxHandshakes = 512

	// maxOutgoing and maxIncoming bound a node's data links, and with them its buffers.
	// A bundle may always have one, so the bounds cost speed and nothing else.
	maxOutgoing = 256
	maxIncoming = 512
)

// Config describes an endpoint. Node and Keys are required.
type Config struct {
	Node string
	// Incarnation tells this run of the node from earlier ones. It defaults to the time, in nanoseconds.
	Incarnation uint64
	// Keys are 32 random bytes each. The first is presented, and all are accepted.
	Keys [][]byte
	// Cluster keeps clusters apart that share a key.
	Cluster string

	// Bind is the address to listen on; the zero value means all. Port 0 picks a free one.
	Bind netip.Addr
	Port uint16
	// Interfaces are shell patterns for the interfaces to dial from. A leading ^ excludes.
	Interfaces []string

	// Transports are those to dial. The default is TCP alone.
	Transports []Transport
	// Links is the number of data links to each peer, or 0 to find the best number by trying.
	Links int
	// Plaintext lets TCP data links carry checksummed plain text, if the peer says so too.
	Plaintext bool
	// NoRelay refuses to pass bytes between other members. The node still uses relays itself.
	NoRelay bool
	// Compress defaults to Auto.
	Compress Compression

	// Grace is how long a peer may be out of reach before its bundle fails, and
	// Idle is how long unused links stay open. Each defaults to 30 seconds.
	// Time in which this process does not run counts toward neither.
	Grace, Idle time.Duration

	// Admit, if set, is asked before each new link. Its error is told to the peer, and completes "the daemon is".
	// It must be quick, and must not use the endpoint.
	Admit func() error

	// Gossip, if set, takes over each connection to the link port that speaks gossip. It must not wait for the other end.
	Gossip func(net.Conn)

	// Trace, if set, is told of each chunk that leaves or arrives. It must be quick, and must not use the endpoint.
	Trace func(Crossing)

	Log *slog.Logger
}

func (c Config) admit() error {
	if c.Admit == nil {
		return nil
	}
	return c.Admit()
}

func (c Config) validate() error {
	if c.Node == "" {
		return errors.New("the node has no name")
	}
	if c.Links < 0 || c.Links > stripe.MaxLinks {
		return fmt.Errorf("the number of links must be from 1 to %d, not %d", stripe.MaxLinks, c.Links)
	}
	for _, transport := range c.Transports {
		if transport != TCP && transport != QUIC {
			return fmt.Errorf("unknown transport %q: use tcp, quic or both", transport)
		}
	}
	if !slices.Contains([]Compression{"", Auto, On, Off}, c.Compress) {
		return fmt.Errorf("unknown compression %q: use auto, on or off", c.Compress)
	}
	return netif.Filter(c.Interfaces).Validate()
}
