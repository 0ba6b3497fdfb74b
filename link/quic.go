package link

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/quic-go/quic-go"

	"p2pd/internal/fdio"
	"p2pd/internal/netif"
	"p2pd/internal/stripe"
)

const (
	// quicWindow covers 1 Gbit/s at 130 ms on one link. It is memory only while a reader lags.
	quicWindow = 16 << 20
	// quicStep is how much lent memory is copied at a time, since quic-go holds on to what it is given while it waits.
	quicStep = 64 << 10
)

var quicConfig = &quic.Config{
	HandshakeIdleTimeout:           connectTimeout,
	KeepAlivePeriod:                10 * time.Second,
	InitialPacketSize:              1200, // fits an MTU of 1280, over IPv6 too
	InitialStreamReceiveWindow:     quicWindow / 8,
	MaxStreamReceiveWindow:         quicWindow,
	InitialConnectionReceiveWindow: quicWindow / 8,
	MaxConnectionReceiveWindow:     quicWindow,
	MaxIncomingStreams:             1,
	MaxIncomingUniStreams:          -1,
}

// quicListener bounds the handshakes that quic-go runs before it yields a connection. They cannot go through the
// gate, since nothing can close one: cancelling its context leaves it in place until it times out.
type quicListener struct {
	listener  *quic.Listener
	transport *quic.Transport
	limit     int64
	pending   atomic.Int64
	refuse    func(from net.Addr, cause error)
}

// disarmKey finds, in a connection's context, what stops its end from counting as a failed handshake.
type disarmKey struct{}

func listenQUIC(socket *net.UDPConn, config *tls.Config, limit int64, refuse func(net.Addr, error)) (*quicListener, error) {
	l := &quicListener{limit: limit, refuse: refuse}
	l.transport = &quic.Transport{
		Conn: socket, ConnContext: l.begin,
		// This costs a round trip, and keeps half of the places from packets with forged sources.
		VerifySourceAddress: func(net.Addr) bool { return l.pending.Load() >= limit/2 },
	}
	var err error
	l.listener, err = l.transport.Listen(config, quicConfig)
	return l, err
}

// begin counts a handshake until it fails or is accepted.
func (l *quicListener) begin(ctx context.Context, client *quic.ClientInfo) (context.Context, error) {
	if l.pending.Add(1) > l.limit {
		l.pending.Add(-1)
		err := fmt.Errorf("%d QUIC handshakes are unfinished", l.limit)
		l.refuse(client.RemoteAddr, err)
		return nil, err
	}
	return context.WithValue(ctx, disarmKey{}, context.AfterFunc(ctx, func() {
		l.pending.Add(-1)
		l.refuse(client.RemoteAddr, context.Cause(ctx))
	})), nil
}

// accept returns the next connection that has proved the key.
func (l *quicListener) accept(ctx context.Context) (*quic.Conn, error) {
	for {
		c, err := l.listener.Accept(ctx)
		if err != nil {
			return nil, err
		}
		if disarm, _ := c.Context().Value(disarmKey{}).(func() bool); disarm() {
			l.pending.Add(-1)
			return c, nil
		}
	}
}

func (l *quicListener) Close() error {
	return errors.Join(l.transport.Close(), l.transport.Conn.Close())
}

// quicConn is the one stream of a QUIC connection.
type quicConn struct {
	keyTracking
	conn    *quic.Conn
	stream  *quic.Stream
	out     *bufio.Writer
	in      []byte
	release func() // frees the dialler's socket
	closing sync.Once
	lost    atomic.Int64
	workers *sync.WaitGroup
}

// dialQUIC gives the link a UDP port of its own, because networks cap and hash by flow.
func dialQUIC(ctx context.Context, r route, config *tls.Config, workers *sync.WaitGroup) (*quicConn, error) {
	listen := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) error { return socket.Control(r.bind) }}
	socket, err := listen.ListenPacket(ctx, "udp", netip.AddrPortFrom(r.local, 0).String())
	if err != nil {
		return nil, err
	}
	transport := &quic.Transport{Conn: socket}
	c := &quicConn{workers: workers, release: func() {
		transport.Close()
		socket.Close()
	}}
	c.conn, err = transport.Dial(ctx, net.UDPAddrFromAddrPort(r.remote), config, quicConfig)
	if err != nil {
		c.release()
		return nil, err
	}
	err = c.open(c.conn.OpenStreamSync(ctx))
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *quicConn) open(stream *quic.Stream, err error) error {
	c.stream, c.out = stream, bufio.NewWriterSize(stream, quicStep)
	return err
}

func (c *quicConn) Read(p []byte) (int, error)  { return c.stream.Read(p) }
func (c *quicConn) Write(p []byte) (int, error) { return c.out.Write(p) }
func (c *quicConn) Flush() error                { return c.out.Flush() }

func (c *quicConn) readLent(l *lease, p []byte) (int, error) {
	if c.in == nil {
		c.in = make([]byte, quicStep)
	}
	n, err := c.stream.Read(c.in[:min(len(p), quicStep)])
	if !l.Enter() {
		return n, fdio.ErrRevoked // an error of the stream's own will come again
	}
	copy(p, c.in[:n])
	l.Leave(nil)
	return n, err
}

func (c *quicConn) writeLent(l *lease, p []byte, _ stripe.Backing) (int, error) {
	written := 0
	for written < len(p) {
		if c.out.Available() == 0 {
			err := c.out.Flush()
			if err != nil {
				return written, err
			}
		}
		if !l.Enter() {
			return written, fdio.ErrRevoked
		}
		n, err := c.out.Write(p[written:min(len(p), written+c.out.Available())]) // it fits, so it cannot wait
		l.Leave(nil)
		written += n
		if err != nil {
			return written, err
		}
	}
	return written, nil
}

// Close works in the background, because quic-go waits for its connection's goroutine.
func (c *quicConn) Close() error {
	c.untrack(c)
	c.closing.Do(func() {
		c.workers.Go(func() {
			_ = c.conn.CloseWithError(0, "") // it always returns nil
			if c.release != nil {
				c.release()
			}
		})
	})
	return nil
}

func (c *quicConn) describe() connInfo {
	stats := c.conn.ConnectionStats()
	c.lost.Store(max(c.lost.Load(), int64(stats.PacketsLost))) // quic-go allows its count to fall, which a counter must not
	return connInfo{
		transport: QUIC, congestion: "reno", rtt: stats.SmoothedRTT, minRTT: stats.MinRTT, unanswered: math.MaxInt64,
		retransmits: c.lost.Load(),
		local:       netif.AddrOf(c.conn.LocalAddr()), remote: netif.AddrOf(c.conn.RemoteAddr()),
	}
}
