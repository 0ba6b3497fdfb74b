package link

import (
	"time"

	"p2pd/internal/stripe"
)

const (
	// maxOpenedAhead is how many data links Open shares among the peers that it was lately called for. Each costs both ends
	// a handshake, perhaps for nothing, and a node with many peers spreads its traffic over many links anyway.
	maxOpenedAhead = 3 * stripe.InitialLinks

	// openDelay lets a caller name all its peers before the first takes its share.
	openDelay = 200 * time.Microsecond
)

// opening is how far a bundle has got with a call of Open.
type opening uint8

const (
	notOpened    opening = iota // Open moves it on
	openAsked                   // the next tick takes its share of maxOpenedAhead
	openFinished                // it counts toward other peers' shares until handshakeTimeout has passed
)

// Open dials the links to the peer in the background, so that a first transfer finds them up. They close when idle, as any do.
// It is cheap to call again. With many peers, each gets fewer data links ahead of their use, or only its control link.
func (e *Endpoint) Open(peer string) {
	e.use(peer, func(b *bundle, now time.Time) {
		if b.opening != notOpened {
			return
		}
		b.opening, b.openedAt = openAsked, now
		e.opening.Add(1)
		if b.controlLink == nil {
			b.send(now, nil)
		}
		b.tickWithin(now, openDelay)
	})
}

func (b *bundle) tendOpening(now time.Time) {
	switch {
	case b.opening == openAsked:
		b.opening = openFinished
		links := min(stripe.InitialLinks, maxOpenedAhead/int(b.endpoint.opening.Load()))
		b.demand = max(b.demand, links)
	case now.Sub(b.openedAt) > handshakeTimeout:
		b.endOpening()
	}
}

func (b *bundle) endOpening() {
	if b.opening != notOpened {
		b.opening = notOpened
		b.endpoint.opening.Add(-1)
	}
}
