package link

import (
	"crypto/tls"
	"errors"
	"net"
	"os"
	"sync"

	"p2pd/internal/fdio"
	"p2pd/internal/stripe"
)

// errDry is a net.Error that is Temporary, because crypto/tls can read on only after one of those.
var errDry = os.ErrDeadlineExceeded

// tlsConn is TLS over TCP. crypto/tls only ever exchanges bytes with the buffers beneath
// it while a lease is held, so the lease is never held across a wait.
type tlsConn struct {
	tls   *tls.Conn
	under *tlsBuffers
}

// tlsBuffers is the net.Conn that crypto/tls sees.
type tlsBuffers struct {
	net.Conn
	tcp *tcpConn

	in     *fdio.Buffer // nil unless unread is in it
	unread []byte
	dry    bool // Read fails with errDry where it would wait

	// writing guards tcp's held bytes, since crypto/tls also writes from Read: alerts and key updates.
	writing sync.Mutex
	holding bool // false during the handshake, which does not know to flush
}

func newTLSConn(tcp *tcpConn, config *tls.Config, side func(net.Conn, *tls.Config) *tls.Conn) *tlsConn {
	under := &tlsBuffers{Conn: tcp.socket, tcp: tcp}
	return &tlsConn{tls: side(under, config), under: under}
}

func (c *tlsConn) handshake() error {
	err := c.tls.Handshake()
	c.under.holding = true
	return err
}

func (b *tlsBuffers) Read(p []byte) (int, error) {
	if len(b.unread) == 0 {
		if b.dry {
			return 0, errDry
		}
		err := b.fill()
		if err != nil {
			return 0, err
		}
	}
	n := copy(p, b.unread)
	b.unread = b.unread[n:]
	if len(b.unread) == 0 {
		b.in.Free()
		b.in, b.unread = nil, nil
	}
	return n, nil
}

func (b *tlsBuffers) fill() error {
	in, n, err := b.tcp.ReadBuffer()
	if err == nil {
		b.in, b.unread = in, in[:n]
	}
	return err
}

func (b *tlsBuffers) Write(p []byte) (int, error) {
	b.writing.Lock()
	defer b.writing.Unlock()
	if b.holding {
		return b.tcp.Write(p)
	}
	return b.tcp.Conn.Write(p)
}

func (c *tlsConn) Read(p []byte) (int, error)  { return c.tls.Read(p) }
func (c *tlsConn) Write(p []byte) (int, error) { return c.tls.Write(p) }

func (c *tlsConn) Flush() error {
	c.under.writing.Lock()
	defer c.under.writing.Unlock()
	return c.under.tcp.Flush()
}

// tryFlush is Flush without waiting. It reports whether everything went.
func (c *tlsConn) tryFlush() bool {
	c.under.writing.Lock()
	defer c.under.writing.Unlock()
	tcp := c.under.tcp
	if len(tcp.held) > 0 {
		n, _ := tcp.TryWrite(tcp.held) // Flush will meet the error again
		tcp.held = tcp.held[:copy(tcp.held, tcp.held[n:])]
	}
	if len(tcp.held) > 0 {
		return false
	}
	tcp.letGo()
	return true
}

func (c *tlsConn) readLent(l *lease, p []byte) (int, error) {
	for {
		if !l.Enter() {
			return 0, fdio.ErrRevoked
		}
		var n int
		var err error
		c.under.dry = true
		for n < len(p) && err == nil {
			var more int
			more, err = c.tls.Read(p[n:])
			n += more
		}
		c.under.dry = false
		l.Leave(nil)
		switch {
		case !errors.Is(err, errDry):
			return n, err
		case n > 0:
			return n, nil
		}
		err = c.under.fill()
		if err != nil {
			return 0, err
		}
	}
}

func (c *tlsConn) writeLent(l *lease, p []byte, _ stripe.Backing) (int, error) {
	const batch = 16 * 16 << 10 // records that fill an fdio.Buffer
	for written := 0; ; {
		if !l.Enter() {
			return written, fdio.ErrRevoked
		}
		n, err := c.tls.Write(p[written:min(len(p), written+batch)])
		l.Leave(nil)
		// The last batch waits for the trailer that follows it.
		written += n
		if err != nil || written == len(p) {
			return written, err
		}
		err = c.Flush()
		if err != nil {
			return written, err
		}
	}
}

// Close sends no close_notify, which could block. Frames have lengths, so truncation shows anyway.
func (c *tlsConn) Close() error { return c.under.tcp.Close() }

func (c *tlsConn) describe() connInfo { return c.under.tcp.describe() }

// leaveTLS returns what a data link over c carries after the hellos: plain text, sealed records, or c itself.
func leaveTLS(c conn, plaintext, dialled bool) (conn, error) {
	secure, ok := c.(*tlsConn)
	switch {
	case ok && plaintext:
		return secure.under.tcp, nil
	case ok && suitsRecords(secure):
		records, err := newRecordConn(secure, dialled)
		if err != nil {
			return c, err
		}
		return records, nil
	}
	return c, nil
}
