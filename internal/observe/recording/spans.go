package recording

import (
	"sync"
	"time"

	"p2pd/internal/shm"
	"p2pd/internal/spanbuf"
	"p2pd/internal/trace"
)

// spanInterval is how often the clients' buffers are emptied while a recording runs. No client can fill its own that fast.
const spanInterval = 10 * time.Millisecond

// SpanSource is one client's span buffer.
type SpanSource struct {
	Process trace.Process
	Mapping *shm.Mapping
	// Clock is the client's, from just before it passed the buffer.
	Clock spanbuf.Clock
	// Broken ends a client that has written nonsense. It must take no lock.
	Broken func(error)

	reader spanbuf.Reader
	offset time.Duration // from the client's clock to the tracker's
}

// SpanCollector is the [Sampler] that moves spans from the clients' buffers to the recordings.
type SpanCollector struct {
	tracker *trace.Tracker

	// mu is taken before the tracker's locks.
	mu      sync.Mutex
	sources map[*SpanSource]bool
	running bool        // some recording is
	timer   *time.Timer // while a sweep is due
	encoded []byte
}

// Attach starts to collect from a client, and so answers it.
func (c *SpanCollector) Attach(source *SpanSource) {
	source.offset = spanbuf.Offset(source.Clock, spanbuf.ReadClock(c.tracker.Now))
	source.reader = spanbuf.NewReader(source.Mapping.Memory)

	c.mu.Lock()
	defer c.mu.Unlock()
	c.sources[source] = true
	c.collect(source)
	c.announce(source, c.tracker.Horizon())
	c.schedule()
}

// Detach takes a client's last spans, even if its process has died, and closes the mapping.
func (c *SpanCollector) Detach(source *SpanSource) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.collect(source)
	c.announce(source, 0)
	delete(c.sources, source)
	source.Mapping.Close()
}

// SetSampling tells every client which spans the recordings want now.
func (c *SpanCollector) SetSampling(on bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.running = on
	for source := range c.sources {
		c.announce(source, c.tracker.Horizon())
	}
	c.schedule()
}

// Sweep takes every span that has ended.
func (c *SpanCollector) Sweep() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for source := range c.sources {
		c.collect(source)
	}
}

// schedule needs c.mu, as do announce and collect.
func (c *SpanCollector) schedule() {
	if c.timer != nil || !c.running || len(c.sources) == 0 {
		return
	}
	c.timer = time.AfterFunc(spanInterval, func() {
		c.Sweep()
		c.mu.Lock()
		defer c.mu.Unlock()
		c.timer = nil
		c.schedule()
	})
}

// announce gives a client the tracker's horizon, on its own clock.
func (c *SpanCollector) announce(source *SpanSource, horizon time.Duration) {
	if horizon == 0 {
		horizon = spanbuf.Off
	} else if horizon != spanbuf.On {
		horizon -= source.offset
	}
	source.touch(func() { source.reader.SetHorizon(horizon) })
}

func (c *SpanCollector) collect(source *SpanSource) {
	var dropped int64
	var err error
	c.encoded = c.encoded[:0]
	source.touch(func() { c.encoded, dropped, err = source.reader.Take(c.encoded) })
	if dropped > 0 {
		c.tracker.DropSpans(dropped)
	}

	now := c.tracker.Now()
	add := func(s spanbuf.Span) {
		// Whatever the client says, a span lies within the daemon's life.
		s.End = min(max(s.End+source.offset, 0), now)
		s.Start = min(max(s.Start+source.offset, 0), s.End)
		c.tracker.AddSpan(source.Process, s)
	}
	if err == nil {
		err = spanbuf.Parse(c.encoded, add)
	}
	if err != nil {
		source.Broken(err)
	}
}

// touch uses the client's memory. If that has a hole, the mapping ends the client.
func (s *SpanSource) touch(use func()) {
	if s.Mapping.Check() == nil {
		_ = shm.Try(use)
	}
}

// samplers is several as one.
type samplers []Sampler

func (all samplers) SetSampling(on bool) {
	for _, s := range all {
		s.SetSampling(on)
	}
}

func (all samplers) Sweep() {
	for _, s := range all {
		s.Sweep()
	}
}
