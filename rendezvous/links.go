package rendezvous

// Gossip borrows connections from the links for nodes that its own port does not reach. Such a side connection is
// authenticated, and may have been dialled in reverse or relayed. Its first byte says what it is for.

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"p2pd/link"
)

// Links is what gossip needs of a link.Endpoint.
type Links interface {
	// Identify asks which node listens at an address.
	Identify(ctx context.Context, at netip.AddrPort) (node string, incarnation uint64, err error)
	// Dial opens a side connection to a node, over any kind of path.
	Dial(ctx context.Context, node string) (net.Conn, error)
	// DialDirect opens one without the help of other members.
	DialDirect(ctx context.Context, node string) (net.Conn, error)
	// DialAddress opens one to whichever node listens at an address, which is a path to that node from then on.
	DialAddress(ctx context.Context, at netip.AddrPort) (conn net.Conn, node string, err error)
	// Accept returns the next one that another node has opened. It fails only when ctx or the endpoint has ended.
	Accept(ctx context.Context) (conn net.Conn, node string, err error)
	// Reach says what is known of the paths to a node, and does no I/O.
	Reach(node string) link.Reach
	// Adopt takes over a connection that has come to the gossip port, and is meant for the links.
	Adopt(conn net.Conn)
}

// What a side connection is for.
const (
	forStream   byte = 1 // one exchange of memberlist's, as on the gossip port
	forTunnel   byte = 2 // packets: see tunnel.go
	forQuestion byte = 3 // whether a name is in use: see duplicate.go
)

// maxSideFrame holds a packet and a name.
const maxSideFrame = 2 << 10

// dialSide opens a side connection to a node.
//
// Every member tries a lost node for a day, so they do not ask each other for help with that. One that could relay
// finds the node itself, and a node that could call back joins by itself.
func (c *Cluster) dialSide(ctx context.Context, node string, purpose byte) (net.Conn, error) {
	dial := c.config.Links.Dial
	if !c.isLive(node) {
		dial = c.config.Links.DialDirect
	}
	conn, err := dial(ctx, node)
	if err != nil {
		return nil, err
	}
	return statePurpose(conn, purpose)
}

// statePurpose closes conn if it fails.
func statePurpose(conn net.Conn, purpose byte) (net.Conn, error) {
	_, err := conn.Write([]byte{purpose})
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

func (c *Cluster) acceptSides() {
	for {
		conn, node, err := c.config.Links.Accept(c.ctx)
		if err != nil {
			return
		}
		side := c.transport.admit(conn)
		c.workers.Go(func() { c.serveSide(side, node) })
	}
}

func (c *Cluster) serveSide(side *stream, node string) {
	_ = side.SetDeadline(time.Now().Add(gossipTimeout))
	var purpose [1]byte
	_, _ = io.ReadFull(side, purpose[:]) // one that says nothing has no purpose, and is closed

	switch purpose[0] {
	case forStream:
		c.transport.serveStream(side)
	case forTunnel:
		c.tunnels.serve(side.release(), node)
	case forQuestion:
		c.answerQuestion(side)
	default:
		side.Close()
	}
}

// readSideFrame reads a length, and returns that many bytes.
func readSideFrame(from io.Reader) ([]byte, error) {
	var length [4]byte
	_, err := io.ReadFull(from, length[:])
	if err != nil {
		return nil, err
	}
	size := binary.LittleEndian.Uint32(length[:])
	if size > maxSideFrame {
		return nil, errors.New("a frame is too long")
	}
	body := make([]byte, size)
	_, err = io.ReadFull(from, body)
	return body, err
}
