package daemon

import (
	"io/fs"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"p2pd/chunk"
	"p2pd/internal/handover"
	"p2pd/link"
)

// DefaultChunks trades the cost per chunk against the time that the last chunk of a transfer takes on one link.
var DefaultChunks = chunk.Limits{Min: 128 << 10, Max: 1 << 20}

const (
	defaultGrace = 30 * time.Second

	// DefaultStoreShare is the percentage of [headroom.Memory] that the store may take.
	DefaultStoreShare = 25
	// DefaultStoreKeep lets a publisher make the difference between its last two versions.
	DefaultStoreKeep = 2
	DefaultStoreAge  = 7 * 24 * time.Hour
)

// Config is everything that `p2pd serve` can be told. A port of 0 picks a free one.
type Config struct {
	Name    string
	Cluster string
	Site    string // the name of this node's site, if it has one
	Keys    [][]byte
	KeyFile string // where Keys came from, for the doctor to check
	Seeds   []string

	// Private makes it one job's own: see private.go in package session.
	Private bool
	// Note, if there is one, has what such a daemon's predecessors knew, and gets what this one learns.
	Note *handover.Note

	Socket      string // with @ in front, an abstract one, which only the daemon's own user may use
	SocketMode  fs.FileMode
	SocketGroup string
	Inherited   *net.UnixListener // already bound to Socket, whose file is then left as it is

	Bind                           netip.Addr
	LinkPort, GossipPort, HTTPPort uint16
	Interfaces                     []string
	Advertise                      []string

	Transports  []link.Transport
	Links       int // 0 is auto
	Chunks      chunk.Limits
	Plaintext   bool
	NoRelay     bool
	Compress    link.Compression
	Grace, Idle time.Duration
	// RestartWait is how long clients and peers wait for this daemon after Drain. If it is 0, Drain is Close.
	RestartWait time.Duration

	// StoreLimit is in bytes. StoreKeep counts versions of a name, and StoreAge is how long one that nobody uses is held.
	StoreLimit int64
	StoreKeep  int
	StoreAge   time.Duration

	Log *slog.Logger
}
