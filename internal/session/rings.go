package session

// A client that passes memory for rings with its hello gets and sends all later frames through them.
// The socket then carries only bells and descriptors.

import (
	"fmt"

	"p2pd/internal/ring"
	"p2pd/internal/shm"
)

// bellsAtOnce is how many one read of the socket takes.
const bellsAtOnce = 64

// rings is a session's end of them.
type rings struct {
	*ring.Conn
	mapping *shm.Mapping
}

// bell is a session as a ring.Bell.
type bell session

// Ring may find the socket full, but then the client has bells to hear. If the client has gone, Await finds out.
func (b *bell) Ring() { b.conn.Poke() }

func (b *bell) Await() error {
	_, err := (*session)(b).readSocket(b.bells[:])
	return err
}

// adoptRings maps the rings, if the client has passed memory for them.
func (s *session) adoptRings() (*rings, error) {
	file := s.popFile()
	if file == nil {
		return nil, nil
	}
	mapping, err := shm.Adopt(file, ring.Size, false, s.metHole)
	if err != nil {
		file.Close()
		return nil, fmt.Errorf("its rings cannot be used: %w", err)
	}
	mapping.DropFile()
	return &rings{Conn: ring.New(mapping.Memory, ring.Daemon, (*bell)(s)), mapping: mapping}, nil
}

// useRings comes before the welcome, which is the first frame to be written. adopted may be nil.
func (s *session) useRings(adopted *rings) {
	if adopted == nil {
		return
	}
	s.outbox.conn = adopted
	s.rings.Store(adopted)
	if s.cause.Load() != nil { // an interrupt has just missed them
		adopted.Stop()
	}
}

// close may be called on nil.
func (r *rings) close() {
	if r != nil {
		r.mapping.Close()
	}
}

// collectFile reads the socket up to the next descriptor. A client passes each before it writes its frame, so this never waits.
func (s *session) collectFile() error {
	for s.rings.Load() != nil && len(s.files) == 0 {
		n, err := s.checkFiles(s.conn.TryReadFiles(s.bells[:], s.ancillary, &s.files))
		if n == 0 || err != nil {
			return err
		}
	}
	return nil
}
