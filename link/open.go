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
	openFinished                // it keeps that share, and dials, for as long as a handshake may take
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
		b.tickWithin(now, openDelay)
	})
}

func (b *bundle) tendOpening(now time.Time) {
	if b.opening == notOpened {
		return
	}
	if b.opening == openAsked {
		b.opening = openFinished
		b.ahead = b.endpoint.takeShare()
		b.demand = max(b.demand, b.ahead)
	}

	// Both ends usually call Open at once, and one control link serves both. So one of them gives the other a head start.
	age := now.Sub(b.openedAt)
	_, waiting := b.control.Waiting()
	ourTurn := b.side() == 1 || age >= quietTick
	if b.controlLink == nil && !waiting && ourTurn {
		b.send(now, nil)
	}

	if age > min(handshakeTimeout, b.endpoint.config.Idle) {
		b.endOpening()
	}
}

// takeShare returns how many data links one more peer gets of maxOpenedAhead.
func (e *Endpoint) takeShare() int {
	share := min(stripe.InitialLinks, maxOpenedAhead/e.opening.Load())
	taken := e.openedAhead.Add(share)
	excess := min(share, max(0, taken-maxOpenedAhead))
	e.openedAhead.Add(-excess)
	return int(share - excess)
}

func (b *bundle) endOpening() {
	if b.opening == notOpened {
		return
	}
	b.endpoint.opening.Add(-1)
	b.endpoint.openedAhead.Add(-int64(b.ahead))
	b.opening, b.ahead = notOpened, 0
}
