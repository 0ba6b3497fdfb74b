package link

import (
	"io"
	"net/netip"
	"runtime"
	"sync"
	"time"

	"github.com/zeebo/xxh3"

	"p2pd/internal/stripe"
)

// conn is an authenticated stream to a peer: TLS or plain text over TCP, or QUIC.
// It allows one reader and one writer at a time, and Close never blocks.
type conn interface {
	io.ReadWriteCloser
	// Flush sends what Write and writeLent have held back.
	Flush() error

	// readLent and writeLent are Read and Write for lent memory. They touch it only inside
	// the lease, never wait while inside it, and return fdio.ErrRevoked once it is revoked.
	readLent(l *lease, p []byte) (int, error)
	writeLent(l *lease, p []byte, backing stripe.Backing) (int, error)

	describe() connInfo
}

type connInfo struct {
	transport     Transport
	local, remote netip.AddrPort
	rtt, minRTT   time.Duration
	proxied       bool // the socket ends at a tunnel or a relay, so minRTT is only what its hello took
	congestion    string
	retransmits   int64 // packets
	// deliveryRate is the bytes a second that the path last carried while it had some to carry, or 0 if the transport cannot tell.
	deliveryRate float64
	// unanswered is how long the path has left bytes unacknowledged, as far as the transport can tell. TCP can,
	// since the peer's kernel answers even when its daemon is busy.
	unanswered time.Duration
}

// lease is a link's permission to touch the memory of its current chunk.
type lease struct {
	mu      sync.Mutex
	revoked bool
	// entered says that the link holds mu, which a fault must then release. Only the link uses it.
	entered bool
	// crowded says that other links were waiting to begin when this chunk did. Only the link's writer uses it.
	crowded bool
	// sum covers the bytes touched so far on a plain-text link, and nothing on others. XXH3 runs at three times the speed of CRC-32C.
	sum xxh3.Hasher
}

// renew starts a chunk. It needs the peer's lock, which orders it against revoke.
func (l *lease) renew() {
	l.revoked = false
	l.sum.Reset()
}

// takeTurns goes between the steps of a long write. A socket takes a whole window before it makes its writer wait, and the
// other links should not wait that long to begin. Yielding at other times would delay messages, since Go then polls the network less.
func (l *lease) takeTurns() {
	if l != nil && l.crowded {
		runtime.Gosched()
	}
}

// revoke waits at most for one copy that is under way.
func (l *lease) revoke() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.revoked = true
}

// Enter implements fdio.Guard. A nil lease is for memory that nobody takes back.
func (l *lease) Enter() bool {
	if l == nil {
		return true
	}
	l.mu.Lock()
	if l.revoked {
		l.mu.Unlock()
		return false
	}
	l.entered = true
	return true
}

// Leave implements fdio.Guard. The bytes are still in cache, so this is the cheap moment to sum them.
func (l *lease) Leave(touched []byte) {
	if l == nil {
		return
	}
	_, _ = l.sum.Write(touched) // it cannot fail
	l.entered = false
	l.mu.Unlock()
}
