package stripe

import "fmt"

// Landing records where expected chunks go and which link is writing each.
// A chunk has one writer at a time, and lands once. The zero value expects nothing.
type Landing struct {
	spots map[Key]spot
}

type spot struct {
	memory  []byte
	writer  Evictor
	attempt uint32
}

// Len returns the number of chunks still expected.
func (l *Landing) Len() int { return len(l.spots) }

// Expect lends memory for a chunk until it lands or is revoked.
func (l *Landing) Expect(key Key, memory []byte) {
	if l.spots == nil {
		l.spots = map[Key]spot{}
	}
	l.spots[key] = spot{memory: memory}
}

// Expects reports whether memory is lent for a chunk. If not, a link asks its handler before it calls Begin.
func (l *Landing) Expects(key Key) bool {
	_, expected := l.spots[key]
	return expected
}

// Revoke takes a chunk's memory back. No link touches it afterwards.
func (l *Landing) Revoke(key Key) {
	if writer := l.spots[key].writer; writer != nil {
		writer.Evict()
	}
	delete(l.spots, key)
}

// Begin returns the memory into which link may read a chunk, or nil if it must
// discard the bytes. A later attempt evicts an earlier one, since the sender
// has given up on that; an earlier one never evicts a later.
func (l *Landing) Begin(link Evictor, key Key, attempt uint32, length int) ([]byte, error) {
	s, expected := l.spots[key]
	switch {
	case !expected:
		return nil, nil
	case length != len(s.memory):
		return nil, fmt.Errorf("chunk %d has %d bytes where %d were expected", key.Index, length, len(s.memory))
	case s.writer != nil && attempt <= s.attempt:
		return nil, nil
	case s.writer != nil:
		s.writer.Evict()
	}
	l.spots[key] = spot{memory: s.memory, writer: link, attempt: attempt}
	return s.memory, nil
}

// End closes what Begin opened; intact says that every byte was read and verified.
// landed is true once per chunk. settled means that no further copy is needed.
func (l *Landing) End(link Evictor, key Key, intact bool) (landed, settled bool) {
	s, expected := l.spots[key]
	switch {
	case !expected:
		return false, true
	case s.writer != link:
		return false, false
	case !intact:
		l.spots[key] = spot{memory: s.memory}
		return false, false
	}
	delete(l.spots, key)
	return true, true
}
