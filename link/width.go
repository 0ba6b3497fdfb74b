package link

import (
	"errors"
	"maps"
	"runtime"
	"slices"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/stripe"
)

const (
	// silenceLimit is how long a data link may owe a receipt and say nothing. It is then
	// closed and dialled afresh, because TCP's own retries back off to minutes.
	silenceLimit = 3 * time.Second

	// unevenPieces lets paths of different speeds finish within a few percent of each other.
	unevenPieces = 64

	// probeHeadStart is how long untried paths get to answer before their share of the links goes to the others.
	probeHeadStart = 30 * time.Millisecond
)

var errSilent = errors.New("the link fell silent")

// width returns how many data links the bundle should have while it is sending.
func (b *bundle) width() int {
	e := b.endpoint
	if e.config.Links > 0 {
		return min(e.config.Links, e.fairShare())
	}
	return min(max(b.growth.Links(), b.paths.working()), e.fairShare())
}

// pieces is [Endpoint.Width].
func (b *bundle) pieces() int {
	links := b.width()
	switch {
	case b.paths.working() > 1 && links > 1:
		return max(links, unevenPieces)
	case b.pace.Fast() && b.endpoint.config.Links == 0:
		// Two let one end work on a chunk while the other works on the next.
		return min(links, max(2, runtime.GOMAXPROCS(0)))
	}
	return links
}

// samplePace leaves a long path slow, since round trips hold its links back whatever their rate.
func (b *bundle) samplePace(now time.Time) {
	l := b.lastWriter
	b.lastWriter = nil
	if l != nil && !l.ended && l.rtt < stripe.FarRTT {
		b.pace.Observe(now, l.conn.describe().deliveryRate)
	}
}

func (e *Endpoint) fairShare() int { return max(1, maxOutgoing/max(1, int(e.senders.Load()))) }

func (b *bundle) setSending(sending bool) {
	switch {
	case sending && !b.sending:
		b.endpoint.senders.Add(1)
		b.sendingSince = awake.Now()
	case !sending && b.sending:
		b.endpoint.senders.Add(-1)
		b.demand = 0
	}
	b.sending = sending
}

// wantsDataLinks reports whether links that are missing should be dialled now.
func (b *bundle) wantsDataLinks(now time.Time) bool {
	return b.scheduler.Len() > 0 || now.Sub(b.lastPut) < chunkLinger || b.ahead > 0
}

// tendData opens, replaces and closes data links.
func (b *bundle) tendData(now time.Time) {
	b.tendOpening(now)
	recent := now.Sub(later(b.lastPut, b.openedAt)) < b.endpoint.config.Idle
	b.setSending(b.scheduler.Len() > 0 || recent && b.demand > 0)
	b.receiptsInDoubt = false
	if !b.sending && len(b.links) == 1 && b.controlLink != nil {
		return
	}

	b.scheduler.Tick(now)
	b.samplePace(now)
	collided := b.collisions.Find(now, &b.scheduler)
	if collided != nil {
		collided.Retire() // prune then leaves it out, so another is dialled
	}

	width := min(b.width(), b.demand) // a link with no chunk to carry is not worth its handshake
	b.paths.allot(width)
	serving := b.prune(now)
	if !b.sending || !b.wantsDataLinks(now) {
		return
	}
	probing := b.probe(now)
	up := 0
	for _, p := range b.paths.all {
		up += serving[p]
		share := p.share
		if probing && now.Sub(b.sendingSince) < probeHeadStart {
			share = min(share, 1)
		}
		for range share - serving[p] - p.dialing {
			b.dialData(p)
		}
	}
	if b.endpoint.config.Links == 0 {
		b.observe(now, up >= width)
	}
}

// prune closes links that are dead or not wanted, and counts those left on each path.
func (b *bundle) prune(now time.Time) map[*path]int {
	serving := map[*path]int{}
	for _, tag := range slices.Sorted(maps.Keys(b.links)) {
		switch l := b.links[tag]; l.role {
		case Control:
		case Incoming:
			// Its sender closes it when idle, unless the path is gone.
			if now.Sub(l.heard) > 2*b.endpoint.config.Idle+b.endpoint.config.Grace {
				b.detach(l, nil)
			}
		case Outgoing:
			b.pruneOutgoing(now, l, serving)
		}
	}
	return serving
}

func (b *bundle) pruneOutgoing(now time.Time, l *link, serving map[*path]int) {
	// A path that refuses new links keeps those that it has, for as long as they work. So does a peer that dialled them.
	surplus := l.path != nil && l.path.err == nil && serving[l.path] >= l.path.share
	if surplus || !b.sending && l.path != nil {
		l.lane.Retire()
	}
	b.receiptsInDoubt = b.receiptsInDoubt || l.lane.Stalled()

	since, waiting := l.lane.Waiting()
	switch {
	case waiting && now.Sub(later(since, l.heard)) > l.silenceLimit():
		if l.path != nil {
			l.path.failed(now, errSilent)
		}
		b.detach(l, errSilent)
	case !l.lane.Retired():
		serving[l.path]++
	case !waiting:
		b.detach(l, nil)
	}
}

// probe tries each path that is not known to work and is due, and reports whether any try is under way.
func (b *bundle) probe(now time.Time) (probing bool) {
	for _, p := range b.paths.all {
		if p.works() || !b.paths.eligible(p) {
			continue
		}
		if p.dialing == 0 && !now.Before(p.retry) {
			b.dialData(p)
		}
		probing = probing || p.dialing > 0 && !p.unlikely
	}
	return probing
}

func (b *bundle) observe(now time.Time, complete bool) {
	s := &b.scheduler
	o := stripe.Observation{At: now, Bytes: s.Delivered, Chunks: s.Settled, Busy: complete && s.Len() > 0, Saturated: s.Saturated()}
	for _, p := range b.paths.all {
		if p.share > 0 {
			o.RTT = max(o.RTT, p.rtt)
		}
	}
	b.growth.Observe(o)
}
