package link

// What a socket needs when something between its ends rewrites addresses. A NAT forgets connections that
// are idle, and a tunnel or a relay ends TCP halfway, so that the kernel's figures stop there too.

import (
	"net"
	"net/netip"
	"slices"
	"time"

	"p2pd/internal/netif"
)

const (
	// keepAlive is far below the 30 seconds after which the most forgetful NATs drop a connection.
	// It is also how soon an idle link finds out that its NAT has a new address.
	keepAlive = 2 * time.Second

	// A hello's round trip includes the acceptor's work. It shows a proxy only if it is this much above twice the kernel's.
	proxyMargin = 20 * time.Millisecond
)

// socketOf returns the socket beneath a conn that has not left TLS for sealed records, or nil over QUIC.
func socketOf(c conn) *tcpConn {
	switch c := c.(type) {
	case *tlsConn:
		return c.under.tcp
	case *tcpConn:
		return c
	}
	return nil
}

// ends returns the local and the remote address.
func (c *tcpConn) ends() []netip.AddrPort {
	return []netip.AddrPort{netif.AddrOf(c.socket.LocalAddr()), netif.AddrOf(c.socket.RemoteAddr())}
}

// noticeTranslation reports whether the dialler sees other addresses than the acceptor does, and acts on that.
func noticeTranslation(c conn, h hello) (translated bool) {
	socket := socketOf(c)
	if socket == nil || len(h.ends) == 0 {
		return false
	}
	mirrored := socket.ends()
	slices.Reverse(mirrored)
	translated = !slices.Equal(h.ends, mirrored)
	if translated || h.reverse {
		socket.keepAlive()
	}
	return translated
}

// adapt acts on the answer to a hello, which took that long to come.
func (c *tcpConn) adapt(reply hello, took time.Duration) {
	// A firewall that lets connections out and none in keeps the same state as a NAT.
	if reply.translated || reply.reverse || reply.undialable {
		c.keepAlive()
	}
	if !reply.translated {
		return
	}
	firstHop := c.describe()
	proxied := reply.relay != "" || firstHop.remote.Addr().IsLoopback() || took > 2*firstHop.minRTT+proxyMargin
	if proxied {
		c.endToEnd = took
	}
}

// keepAlive makes the kernel probe while the socket is idle, which it does even for a daemon that is paused.
func (c *tcpConn) keepAlive() {
	config := net.KeepAliveConfig{Enable: true, Idle: keepAlive, Interval: keepAlive, Count: int(defaultGrace / keepAlive)}
	_ = c.socket.SetKeepAliveConfig(config) // without it, a link that is forgotten is replaced when it is next used
}
