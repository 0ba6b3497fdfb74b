package link

import (
	"errors"
	"time"

	"p2pd/internal/awake"
)

const (
	// stagger is the head start that each path gets over the next when any one of them will do.
	stagger = 30 * time.Millisecond

	// A control link's generation is its round, then its path's preference, then the dialler's side.
	// So both ends settle on the best path of the latest round, whoever dialled and whatever connected first.
	generationRound = 1 << 8
)

var errNoAnswer = errors.New("its host accepts connections but its daemon does not answer: it is frozen or overloaded")

// nextRound needs the peer's lock.
func (b *bundle) nextRound() uint64 {
	b.generation = (b.generation/generationRound + 1) * generationRound
	return b.generation
}

// side is 1 for the node whose name sorts first, and 0 for its peer.
func (b *bundle) side() int {
	if b.endpoint.config.Node < b.peer.name {
		return 1
	}
	return 0
}

// dialControl races the paths for a new control link. It needs the peer's lock.
func (b *bundle) dialControl(paths []*path) {
	e := b.endpoint
	round := b.nextRound()
	old := b.controlLink
	b.dialingControl = true
	e.workers.Go(func() {
		results := make(chan struct{}, len(paths))
		replaced := func() bool {
			b.peer.mu.Lock()
			defer b.peer.mu.Unlock()
			return b.ended || b.controlLink != nil && b.controlLink != old
		}
		pending := 0
		for i, p := range paths {
			pending++
			e.workers.Go(func() {
				b.dial(p, controlTag, round+uint64(2*(maxPaths-i)+b.side()))
				results <- struct{}{}
			})
			select {
			case <-results:
				pending--
			case <-time.After(stagger):
			}
			if replaced() {
				break
			}
		}
		for ; pending > 0 && !replaced(); pending-- {
			<-results
		}
		b.peer.mu.Lock()
		defer b.peer.mu.Unlock()
		b.dialingControl = false
	})
}

// dialData opens one more data link. It needs the peer's lock.
func (b *bundle) dialData(p *path) {
	tag := 2 - b.side()
	for b.links[tag] != nil || b.dialingTags[tag] {
		tag += 2
	}
	if tag > maxTag {
		return
	}
	e, generation := b.endpoint, b.nextRound()
	b.dialingTags[tag] = true
	p.dialing++
	e.workers.Go(func() {
		b.dial(p, tag, generation)
		b.peer.mu.Lock()
		defer b.peer.mu.Unlock()
		delete(b.dialingTags, tag)
		p.dialing--
		b.poke()
	})
}

// dial opens one link and records how its path did.
func (b *bundle) dial(p *path, tag int, generation uint64) {
	e := b.endpoint
	h := e.introduce()
	h.bundle = b.id
	h.peerNode = b.peer.name
	h.tag = tag
	h.generation = generation
	h.reverse, h.relay = p.reverse, p.relay
	h.plaintext = e.config.Plaintext && tag != controlTag && p.transport == TCP && p.kind() != Relayed

	var c conn
	var reply hello
	err := e.config.admit()
	if err == nil {
		c, err = e.connect(b.ctx, p.route)
		err = explainTLS(err)
	}
	if err == nil {
		// Not before now: a call back can take seconds, and come from the peer's next run, which must not take this bundle for new.
		b.peer.mu.Lock()
		h.peerBundle = b.theirs
		if b.theirs == 0 {
			h.reason = b.peer.lastFailure.cause // The peer may still hold the bundle that failed, and not know why it did.
		}
		b.peer.mu.Unlock()
		c, reply, err = e.shakeHands(b.ctx, c, h)
	}
	if err == nil && reply.verdict == welcome {
		h.plaintext, h.translated = h.plaintext && reply.plaintext, reply.translated
		c, err = begin(c, h, true)
	}

	b.peer.mu.Lock()
	defer b.peer.mu.Unlock()
	if err == nil {
		err = b.accepted(reply)
	}
	if err != nil {
		if c != nil {
			c.Close()
		}
		p.failed(awake.Now(), err)
		b.noteDirectPaths()
		return
	}
	p.worked(c.describe())
	b.peer.reached(p.route)
	b.attach(c, h, p)
}

// accepted takes the answer to one of this bundle's hellos. It needs the peer's lock.
func (b *bundle) accepted(reply hello) error {
	switch {
	case reply.node != b.peer.name:
		return wrongNodeError{reply.node}
	case reply.verdict == unknown:
		b.doomed = b.whyGone(reply)
		b.poke()
		return b.doomed
	case reply.verdict != welcome:
		return refusalError(reply.reason)
	case b.theirs != 0 && b.theirs != reply.bundle:
		return b.whyGone(reply) // the next hello names b.theirs, and settles which of the two is current
	}
	b.theirs, b.theirIncarnation = reply.bundle, reply.incarnation
	return nil
}
