package rendezvous

// memberlist opens a stream to join, to sync, and to ping a node that has not answered a packet.

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"

	"p2pd/internal/ports"
)

const (
	// maxStreams bounds inbound gossip connections, each of which lasts a moment.
	maxStreams = 256
	// maxStreamBytes bounds what all open connections together have read. memberlist would buffer 20 MiB from each before it checks the key.
	maxStreamBytes = 32 << 20
	// dialStagger is the head start that each of a node's addresses gets over the next.
	dialStagger = 100 * time.Millisecond
)

// stream is a connection that is bounded in bytes, and ends with the transport at the latest.
type stream struct {
	net.Conn
	transport *transport
	read      atomic.Int64
	disarm    func() bool
	leave     func() bool
}

func (t *transport) track(conn net.Conn, leave func() bool) *stream {
	return &stream{Conn: conn, transport: t, disarm: context.AfterFunc(t.ctx, func() { conn.Close() }), leave: leave}
}

// admit tracks an inbound connection.
func (t *transport) admit(conn net.Conn) *stream { return t.track(conn, t.gate.Enter(conn)) }

func (s *stream) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	s.read.Add(int64(n))
	if s.transport.buffered.Add(int64(n)) > maxStreamBytes {
		return 0, errors.New("too much gossip is arriving at once")
	}
	return n, err
}

// Write closes the stream on an error, because memberlist drops one unclosed when it cannot write its label.
func (s *stream) Write(p []byte) (int, error) {
	n, err := s.Conn.Write(p)
	if err != nil {
		s.Close()
	}
	return n, err
}

// release stops tracking the connection, and returns it.
func (s *stream) release() net.Conn {
	s.transport.buffered.Add(-s.read.Swap(0))
	s.disarm()
	s.leave()
	return s.Conn
}

func (s *stream) Close() error { return s.release().Close() }

// acceptStream takes a connection to the gossip port. It may be a link, since one open port must be enough.
func (t *transport) acceptStream(conn net.Conn) {
	s := t.admit(conn)
	t.workers.Go(func() {
		_ = conn.SetReadDeadline(time.Now().Add(gossipTimeout))
		protocol, err := ports.Sniff(conn)
		_ = conn.SetReadDeadline(time.Time{})

		switch {
		case err != nil:
			s.Close()
		case protocol == ports.Link:
			t.cluster.config.Links.Adopt(s.release())
		default:
			t.serveStream(s)
		}
	})
}

// Adopt takes over a connection that has come to the link port, and is meant for gossip.
func (c *Cluster) Adopt(conn net.Conn) { c.transport.serveStream(c.transport.admit(conn)) }

func (t *transport) serveStream(s *stream) {
	select {
	case t.streams <- s:
	case <-t.ctx.Done():
	}
}

func (t *transport) StreamCh() <-chan net.Conn { return t.streams }

func (t *transport) DialTimeout(address string, timeout time.Duration) (net.Conn, error) {
	return t.DialAddressTimeout(memberlist.Address{Addr: address}, timeout)
}

func (t *transport) DialAddressTimeout(to memberlist.Address, timeout time.Duration) (net.Conn, error) {
	asked, err := netip.ParseAddrPort(to.Addr)
	if err != nil {
		return nil, err
	}
	attempts := []attempt{dialTCP(asked, 0)}
	if to.Name != "" {
		attempts = t.attemptsAt(to.Name, timeout)
	}

	ctx, cancel := context.WithTimeout(t.ctx, timeout)
	defer cancel()
	conn, err := race(ctx, attempts)
	if err != nil {
		return nil, err
	}
	return t.track(conn, func() bool { return false }), nil
}

// attemptsAt lists the ways to open a stream to a node, best first.
func (t *transport) attemptsAt(node string, timeout time.Duration) []attempt {
	c := t.cluster
	overLinks := attempt{
		dial:      func(ctx context.Context) (net.Conn, error) { return c.dialSide(ctx, node, forStream) },
		headStart: timeout / 4,
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	m, live := c.live[node]
	// Only the links check a name. A lost node's address may be another cluster's by now, and a hidden node's another member's.
	if !live || m.hidden() {
		return []attempt{overLinks}
	}

	r, addresses := c.routeTo(m), c.gossipAddresses(m)
	var overTCP []attempt
	for _, address := range addresses {
		overTCP = append(overTCP, dialTCP(address, min(dialStagger, timeout/time.Duration(4*len(addresses)))))
	}
	if r.way == byLinks || len(overTCP) == 0 {
		return append([]attempt{overLinks}, overTCP...)
	}
	// A node that is merely far away answers before the links are troubled.
	overTCP[len(overTCP)-1].headStart = timeout / 4
	return append(overTCP, overLinks)
}

// attempt is one way to connect. The next begins when this has failed, or has had its head start.
type attempt struct {
	dial      func(context.Context) (net.Conn, error)
	headStart time.Duration
}

func dialTCP(address netip.AddrPort, headStart time.Duration) attempt {
	dial := func(ctx context.Context) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", address.String())
	}
	return attempt{dial, headStart}
}

// race returns the first connection that an attempt makes, or else the first error.
func race(ctx context.Context, attempts []attempt) (winner net.Conn, failure error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type result struct {
		conn net.Conn
		err  error
	}
	results := make(chan result)

	for pending := 0; pending > 0 || len(attempts) > 0; {
		var nextIsDue <-chan time.Time
		if len(attempts) > 0 {
			a := attempts[0]
			attempts = attempts[1:]
			pending++
			go func() {
				conn, err := a.dial(ctx)
				results <- result{conn, err}
			}()
			nextIsDue = time.After(a.headStart)
		}

		select {
		case <-nextIsDue:
		case r := <-results:
			pending--
			switch {
			case r.err != nil:
				failure = cmp.Or(failure, r.err)
			case winner != nil:
				r.conn.Close()
			default:
				winner, attempts = r.conn, nil
				cancel()
			}
		}
	}
	if winner == nil {
		return nil, failure
	}
	return winner, nil
}
