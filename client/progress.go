package client

import (
	"slices"
	"sync"
)

// progress counts the bytes of a transfer of files that are done. Any goroutine may use it.
type progress struct {
	report func(done, total int64) // or nil
	alive  func()                  // or nil; called at any sign of life, even one that gains nothing

	mu          sync.Mutex
	done, total int64
}

func (p *progress) add(bytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.done += bytes
	if p.alive != nil {
		p.alive()
	}
	if p.report != nil {
		p.report(p.done, p.total)
	}
}

// meter is one message's part of a progress. Each byte counts once, although a restart has the message copied again.
type meter struct {
	progress *progress
	size     int64
	release  func(bytes int64) // is told of each byte as it is counted

	// The client's reader owns these until the message has ended.
	copied  []interval // in order and apart
	counted int64
}

type interval struct{ start, end int64 }

// note holds the last byte back, since a message that has been copied has yet to be delivered.
func (m *meter) note(offset int64, length int) {
	m.copied = union(m.copied, interval{offset, offset + int64(length)})
	var bytes int64
	for _, i := range m.copied {
		bytes += i.end - i.start
	}
	m.count(min(bytes, max(m.size-1, 0)))
}

func (m *meter) delivered() { m.count(m.size) }

func (m *meter) count(bytes int64) {
	m.progress.add(bytes - m.counted)
	m.release(bytes - m.counted)
	m.counted = bytes
}

func union(set []interval, added interval) []interval {
	first := 0
	for first < len(set) && set[first].end < added.start {
		first++
	}
	after := first
	for after < len(set) && set[after].start <= added.end {
		added = interval{min(added.start, set[after].start), max(added.end, set[after].end)}
		after++
	}
	return slices.Replace(set, first, after, added)
}
