package handover

// The note is lines of JSON, of which the last about each node counts. It is only ever added to, and each addition
// begins a new line. So a kill that tears one spoils no other.

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// maxNote has room for several entries about each node of the largest job.
const maxNote = 16 << 20

// Self is what makes a successor the same node.
type Self struct {
	Name string
	// Folder is where the paths in its settings start.
	Folder                         string
	LinkPort, GossipPort, HTTPPort uint16
}

// Peer is another node of the job.
type Peer struct {
	Name      string
	Addresses []Address
	// Entrances are other places at which it has been joined, such as a forwarded port.
	Entrances []Address `json:",omitempty"`
}

// Address is one place where a peer listens.
type Address struct {
	IP                   netip.Addr
	LinkPort, GossipPort uint16
}

type entry struct {
	Self *Self `json:",omitempty"`
	Peer *Peer `json:",omitempty"`
}

// Note is what a job's daemons on one host have written down so far. It is not safe for concurrent use.
type Note struct {
	file  *os.File
	size  int64
	self  Self
	peers map[string]Peer
}

// openNote takes the lock, which is the process's and goes with it.
func openNote(file *os.File) (*Note, error) {
	err := unix.FcntlFlock(file.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
	if errors.Is(err, unix.EAGAIN) {
		return nil, errors.New("another daemon of this job is running")
	}
	if err != nil {
		return nil, fmt.Errorf("locking the last daemon's note: %w", err)
	}
	text, err := io.ReadAll(io.NewSectionReader(file, 0, maxNote))
	if err != nil {
		return nil, fmt.Errorf("reading the last daemon's note: %w", err)
	}

	n := &Note{file: file, size: int64(len(text)), peers: map[string]Peer{}}
	for line := range bytes.Lines(text) {
		var e entry
		if json.Unmarshal(line, &e) == nil {
			n.apply(e)
		}
	}
	return n, nil
}

func (n *Note) apply(e entry) {
	if e.Self != nil {
		n.self = *e.Self
	}
	if e.Peer != nil {
		n.peers[e.Peer.Name] = *e.Peer
	}
}

// Self returns the zero value until the first daemon has started.
func (n *Note) Self() Self { return n.self }

// Peers returns every node that this one has met.
func (n *Note) Peers() []Peer { return slices.Collect(maps.Values(n.peers)) }

// SetSelf writes only what is news.
func (n *Note) SetSelf(self Self) error {
	if self == n.self {
		return nil
	}
	return n.add(entry{Self: &self})
}

// SetPeer writes only what is news. If the peer has no entrances, it keeps those that it had:
// a successor meets a peer before it finds them again, and they may be the only way to it.
func (n *Note) SetPeer(peer Peer) error {
	before := n.peers[peer.Name]
	if len(peer.Entrances) == 0 {
		peer.Entrances = before.Entrances
	}
	if slices.Equal(peer.Addresses, before.Addresses) && slices.Equal(peer.Entrances, before.Entrances) {
		return nil
	}
	return n.add(entry{Peer: &peer})
}

func (n *Note) add(e entry) error {
	encoded, err := json.Marshal(e)
	if err != nil {
		return err
	}
	line := append([]byte("\n"), encoded...)
	if n.size+int64(len(line)) > maxNote {
		return errors.New("the note for a successor is full")
	}
	_, err = n.file.WriteAt(line, n.size)
	if err != nil {
		return fmt.Errorf("writing the note for a successor: %w", err)
	}
	n.size += int64(len(line))
	n.apply(e)
	return nil
}
