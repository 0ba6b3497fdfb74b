package link

import (
	"context"
	"errors"
	"math"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"p2pd/internal/awake"
	"p2pd/internal/fdio"
	"p2pd/internal/netif"
	"p2pd/internal/stripe"
)

const (
	// maxUnsent is what a socket takes beyond the bytes that are on their way.
	maxUnsent = 64 << 10
	// writeStep is how much plain text a link writes in its turn.
	writeStep = 256 << 10
	// copyBelow is the size of plain text from which a copy costs more than the system calls that it saves.
	copyBelow = 64 << 10
)

// tcpConn is a TCP socket. By itself it is the plain-text conn, and it lies beneath tlsConn.
type tcpConn struct {
	*fdio.Conn
	keyTracking
	socket *net.TCPConn
	held   []byte       // written, but not yet sent
	buffer *fdio.Buffer // where held began, or nil
	corked bool         // the kernel holds back a last partial packet, until Flush

	// endToEnd is the round trip to the peer if the socket leads only as far as a tunnel or a relay, and otherwise 0.
	endToEnd time.Duration
}

func newTCPConn(c net.Conn) (*tcpConn, error) {
	socket, _ := c.(*net.TCPConn)
	raw, err := fdio.New(socket)
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	conn := &tcpConn{Conn: raw, socket: socket}
	control(socket, limitUnsent)
	if conn.describe().minRTT >= stripe.FarRTT {
		// Between sites, any loss cripples the others.
		control(socket, func(fd uintptr) { setCongestion(fd, "bbr") })
	}
	return conn, nil
}

// limitUnsent makes a writer wait once the kernel has that much that it cannot send yet. Otherwise a link's goroutine keeps its
// processor until megabytes of socket buffer are full, while other links have not begun and messages go unread.
func limitUnsent(fd uintptr) {
	_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, maxUnsent) // without it, links are only less even
}

// startNear sets the congestion control that a socket starts with, or that a listener's sockets do. Within a site, BBR's pacing
// timers cost up to half the speed, and they stay on once it has run. An unprivileged process is usually left with Reno.
func startNear(fd uintptr) { setCongestion(fd, "cubic", "reno") }

// dialer leaves by the route's interface, and from local if the route is forced. prepare sees the socket before it connects.
func (r route) dialer(local net.Addr, timeout time.Duration, prepare func(fd uintptr)) net.Dialer {
	dialer := net.Dialer{Timeout: timeout, KeepAlive: -1, Control: func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) {
			r.bind(fd)
			prepare(fd)
		})
	}}
	if r.forced {
		dialer.LocalAddr = local
	}
	dialer.SetMultipathTCP(false)
	return dialer
}

func dialTCP(ctx context.Context, r route) (*tcpConn, error) {
	// The dialer's own timeout would run in real time.
	ctx, cancel := awake.WithTimeout(ctx, connectTimeout)
	defer cancel()

	dialer := r.dialer(net.TCPAddrFromAddrPort(netip.AddrPortFrom(r.local, 0)), 0, startNear)
	c, err := dialer.DialContext(ctx, "tcp", r.remote.String())
	if errors.Is(err, context.Canceled) && errors.Is(context.Cause(ctx), context.DeadlineExceeded) {
		return nil, &net.OpError{Op: "dial", Net: "tcp", Addr: net.TCPAddrFromAddrPort(r.remote), Err: os.ErrDeadlineExceeded}
	}
	if err != nil {
		return nil, err
	}
	return newTCPConn(c)
}

// setCongestion picks the first algorithm that the kernel allows. Status shows what each link ended up with.
func setCongestion(fd uintptr, preferred ...string) {
	for _, name := range preferred {
		if unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, name) == nil {
			return
		}
	}
}

func control(socket syscall.Conn, f func(fd uintptr)) {
	raw, err := socket.SyscallConn()
	if err == nil {
		_ = raw.Control(f) // it fails only on a closed socket
	}
}

func (c *tcpConn) Write(p []byte) (int, error) {
	c.hold()
	c.held = append(c.held, p...)
	return len(p), nil
}

// hold gives held a buffer, until letGo.
func (c *tcpConn) hold() {
	if c.buffer == nil {
		c.buffer = fdio.NewBuffer()
		c.held = c.buffer[:0]
	}
}

// makeRoom lets size more bytes be appended to held, and sends what is there if that is the only way.
func (c *tcpConn) makeRoom(l *lease, size int) error {
	if len(c.held) > 0 && len(c.held)+size > cap(c.held) {
		_, err := c.WritePart(nil, c.held, nil, 0)
		c.letGo()
		if err != nil {
			return err
		}
		l.takeTurns()
	}
	c.hold()
	return nil
}

func (c *tcpConn) Flush() error {
	_, err := c.Conn.Write(c.held)
	c.letGo()
	if c.corked {
		c.cork(false)
	}
	return err
}

// cork does for sendfile what MSG_MORE does for a write. Without it, a chunk's trailer would be a packet of its own.
func (c *tcpConn) cork(on bool) {
	c.corked = on
	value := 0
	if on {
		value = 1
	}
	c.SetOption(unix.IPPROTO_TCP, unix.TCP_CORK, value)
}

func (c *tcpConn) letGo() {
	c.buffer.Free()
	c.buffer, c.held = nil, nil
}

func (c *tcpConn) readLent(l *lease, p []byte) (int, error) { return c.ReadGuarded(l, p) }

func (c *tcpConn) writeLent(l *lease, p []byte, backing stripe.Backing) (int, error) {
	if len(p) < copyBelow {
		return c.holdLent(l, p)
	}
	if backing.File != nil {
		c.cork(true)
	}
	_, err := c.WritePart(nil, c.held, nil, 0)
	c.letGo()
	if err != nil {
		return 0, err
	}

	for written := 0; ; l.takeTurns() {
		step := p[written:min(len(p), written+writeStep)]
		n, err := c.WritePart(l, step, backing.File, backing.Offset+int64(written))
		written += n
		if err != nil || written == len(p) {
			return written, err
		}
	}
}

// holdLent copies a small chunk in between its header and its trailer, so that one system call sends all three.
func (c *tcpConn) holdLent(l *lease, p []byte) (int, error) {
	if !l.Enter() {
		return 0, fdio.ErrRevoked
	}
	n, err := c.Write(p)
	l.Leave(p)
	return n, err
}

func (c *tcpConn) Close() error {
	c.untrack(c)
	return c.socket.Close()
}

func (c *tcpConn) describe() connInfo {
	info := connInfo{transport: TCP, local: netif.AddrOf(c.socket.LocalAddr()), remote: netif.AddrOf(c.socket.RemoteAddr())}
	control(c.socket, func(fd uintptr) {
		info.congestion, _ = unix.GetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION)
		tcp, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if err == nil {
			info.rtt, info.minRTT = time.Duration(tcp.Rtt)*time.Microsecond, time.Duration(tcp.Min_rtt)*time.Microsecond
			info.retransmits, info.deliveryRate = int64(tcp.Total_retrans), float64(tcp.Delivery_rate)
			if tcp.Unacked+tcp.Notsent_bytes > 0 && tcp.Snd_wnd > 0 {
				info.unanswered = time.Duration(tcp.Last_ack_recv) * time.Millisecond
			}
		}
	})
	if c.endToEnd > 0 {
		// The kernel knows only of the first hop.
		info.rtt, info.minRTT = max(info.rtt, c.endToEnd), c.endToEnd
		info.proxied, info.deliveryRate, info.unanswered = true, 0, math.MaxInt64
	}
	return info
}
