package link

// When a peer is said to have no path. That fails a job at once, so whatever may be a passing fault gets its grace instead:
//
//   - both ends have just failed to dial, and the peer has said so itself
//   - no member that might relay is slow, away or restarting
//   - no path has worked before, or none has for the whole grace

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/relay"
)

// noPathDelay is the least that a new bundle looks for a path, since members that could relay may still be joining.
const noPathDelay = 2 * time.Second

// verdictLife is for how long a peer with no path counts as unreachable without a new search. It outlasts such a search.
const verdictLife = 5 * time.Second

// NoPathError means that a peer is running, but that neither node can dial the other and no member relays between them.
type NoPathError struct {
	// Outbound is this node's failure, and Inbound the peer's.
	Outbound, Inbound *DialError
	// Relay is why a member that was asked did not relay. It may be nil.
	Relay error
}

func (e *NoPathError) Error() string {
	relays := "no member relays between them"
	if e.Relay != nil {
		relays = fmt.Sprintf("%s (%v)", relays, e.Relay)
	}
	return fmt.Sprintf("there is no path: %v, %v, and %s. Forward a TCP port to the link port of either, and name it with --advertise", e.Outbound, e.Inbound, relays)
}

// partedError means that a peer is running, and that neither node can dial the other. It says nothing of relays.
type partedError struct{ outbound, inbound *DialError }

func (e *partedError) Error() string { return fmt.Sprintf("%v, and %v", e.outbound, e.inbound) }

func isParted(err error) bool { return errors.As(err, new(*partedError)) }

// noteMet takes a hello of the peer's, over any path. It needs the peer's lock.
func (p *peer) noteMet() { p.met, p.partedSince, p.verdict = true, time.Time{}, nil }

// explainFailures picks the error for a connection that no route of at most the given tier gave.
func (e *Endpoint) explainFailures(p *peer, failed []greeting, worst tier) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, g := range failed {
		if gotThrough(g.err) {
			return g.err
		}
	}
	parted := p.parted(failed)
	if parted == nil {
		return e.dialError(p, failed)
	}
	if worst < relayedTier {
		return parted
	}
	return cmp.Or[error](e.conclude(awake.Now(), p, parted), parted)
}

// parted takes a failure of every route, and returns nil unless the peer has just said itself that it cannot call back.
func (p *peer) parted(failed []greeting) *partedError {
	parted := &partedError{outbound: p.outbound}
	for _, g := range failed {
		if gotThrough(g.err) {
			return nil
		}
		if g.route.tier() == reverseTier {
			parted.inbound, _ = errors.AsType[*DialError](g.err)
		}
	}
	if parted.outbound == nil || parted.inbound == nil {
		return nil
	}
	return parted
}

// hopeless says why a bundle that has never had a link should not wait out its grace. It needs the peer's lock.
func (b *bundle) hopeless(now time.Time) error {
	since, waiting := b.control.Waiting()
	if b.theirs != 0 || !waiting || now.Sub(since) < noPathDelay {
		return nil
	}
	var failed []greeting
	for _, p := range b.paths.all {
		if p.err == nil {
			return nil
		}
		failed = append(failed, greeting{route: p.route, err: p.err})
	}
	parted := b.peer.parted(failed)
	if parted == nil {
		return nil
	}
	return b.endpoint.conclude(now, b.peer, parted)
}

// conclude returns a [NoPathError], which the peer keeps, or nil while there is hope. It needs the peer's lock.
func (e *Endpoint) conclude(now time.Time, p *peer, parted *partedError) error {
	if p.partedSince.IsZero() {
		p.partedSince = now
	}
	mayHeal := p.met && now.Sub(p.partedSince) < e.config.Grace
	if mayHeal || e.mayBeRelayed(now, p) {
		return nil
	}
	p.verdict = &NoPathError{Outbound: parted.outbound, Inbound: parted.inbound, Relay: p.relays.lastFailure()}
	p.verdictAt = now
	return p.verdict
}

// mayBeRelayed reports whether some member may yet turn out to relay. It needs the peer's lock.
func (e *Endpoint) mayBeRelayed(now time.Time, p *peer) bool {
	var declines, awaited bool
	e.members.with(func(d *relay.Directory) {
		declines = d.Declines(p.messenger)
		awaited = d.AwaitsReturn(now) || d.News() != p.relays.news
	})

	// The member that passed the call on reaches both ends, even if gossip has yet to tell of it.
	messengerMay := p.messenger != p.name && !declines && !p.relays.choice.RuledOut(p.messenger)
	return messengerMay || awaited || !p.relays.choice.Hopeless(now)
}

// noteMessenger takes a peer's word, by way of a member, that it cannot call back.
func (e *Endpoint) noteMessenger(peer, member string) {
	p := e.findPeer(peer)
	if p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.messenger = member
	}
}

// recentVerdict returns nil unless the peer has lately been found to have no path.
func (e *Endpoint) recentVerdict(peer string) error {
	p := e.findPeer(peer)
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.verdict == nil || awake.Since(p.verdictAt) > verdictLife {
		return nil
	}
	return fmt.Errorf("out of reach: %w", p.verdict)
}
