package link

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"syscall"

	"github.com/quic-go/quic-go"

	"p2pd/internal/awake"
	"p2pd/internal/gate"
)

// ErrRestarted is the cause of a [Handler]'s Down when another incarnation of the peer has answered.
var ErrRestarted = errors.New("its daemon has restarted")

var errBundleGone = errors.New("it lost touch with this node for too long, and has dropped the connection")

// errWithdrawn means that a dialler has closed a connection that it no longer needs, which is no failed handshake.
var errWithdrawn = errors.New("the dialler has withdrawn")

// whyGone explains a hello which shows that the peer no longer has this bundle.
func (b *bundle) whyGone(h hello) error {
	switch {
	case h.incarnation != b.theirIncarnation:
		return ErrRestarted
	case h.reason != "":
		return fmt.Errorf("%w (%s)", errBundleGone, h.reason)
	}
	return errBundleGone
}

func (e *Endpoint) acceptTCP() {
	gate.AcceptAll(e.tcp, func(socket net.Conn) {
		tcp, err := newTCPConn(socket)
		if err == nil {
			e.acceptSocket(tcp)
		}
	})
}

// acceptSocket takes a socket on which a dialler is about to begin TLS. It does not wait.
func (e *Endpoint) acceptSocket(tcp *tcpConn) {
	c := newTLSConn(tcp, e.serverTLS(), tls.Server)
	e.welcome(c, tcp.socket.RemoteAddr(), func(context.Context) (hello, error) {
		err := e.sniff(tcp)
		if err != nil {
			return hello{}, err
		}
		return hearOverTLS(c)
	})
}

func hearOverTLS(c *tlsConn) (hello, error) {
	err := c.handshake()
	if err != nil {
		return hello{}, err
	}
	return readHello(c)
}

func (e *Endpoint) acceptQUIC() {
	for {
		accepted, err := e.quic.accept(e.ctx)
		if err != nil {
			return
		}
		c := &quicConn{conn: accepted, workers: &e.workers}
		e.welcome(c, accepted.RemoteAddr(), func(ctx context.Context) (hello, error) {
			err := c.open(accepted.AcceptStream(ctx))
			if err != nil {
				return hello{}, err
			}
			return readHello(c)
		})
	}
}

// taker owns a connection once its handshake is done. It is called once, and with nil if the handshake came to nothing.
type taker func(conn)

// welcome runs the handshake of an inbound connection in the background. hear makes c usable, and returns the dialler's hello.
func (e *Endpoint) welcome(c conn, from net.Addr, hear func(context.Context) (hello, error)) {
	leave := e.gate.Enter(c)
	e.workers.Go(func() {
		ctx, cancel := awake.WithTimeout(e.ctx, handshakeTimeout)
		defer cancel()
		disarm := context.AfterFunc(ctx, func() { c.Close() })
		ready, take, err := e.answer(ctx, c, hear)

		evicted, late := leave(), !disarm()
		switch {
		case evicted:
			err = fmt.Errorf("it was the oldest of %d unfinished handshakes", maxHandshakes)
		case late:
			err = fmt.Errorf("no handshake within %v", handshakeTimeout)
		}
		if err != nil {
			e.refuse(from, err)
			ready = nil
		}
		if ready == nil {
			c.Close()
		}
		if take != nil {
			take(ready)
		}
	})
}

// refuse counts and reports a failed handshake, unless Close or a dialler that has left is the cause.
func (e *Endpoint) refuse(from net.Addr, cause error) {
	switch {
	case e.ctx.Err() != nil:
	case hasHungUp(cause):
		e.config.Log.Debug("a dialler hung up in its handshake", "from", from.String(), "cause", cause)
	default:
		e.refused.Add(1)
		e.warnings.Warn("refused a link", "from", from.String(), "cause", explainTLS(cause))
	}
}

// hasHungUp reports whether the other end has closed the connection with no complaint.
// A member does that when it no longer needs the link, or has tired of waiting. One with another key sends an alert first.
func hasHungUp(err error) bool {
	closed, overQUIC := errors.AsType[*quic.ApplicationError](err)
	if overQUIC {
		return closed.Remote
	}
	return errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

// answer hears a hello and replies. ready is nil if either end does not want the connection, which is no failed handshake.
func (e *Endpoint) answer(ctx context.Context, c conn, hear func(context.Context) (hello, error)) (ready conn, take taker, err error) {
	h, err := hear(ctx)
	if errors.Is(err, errWithdrawn) {
		return nil, nil, nil
	}
	if errors.Is(err, errGossip) {
		return c, e.passToGossip, nil
	}
	if err != nil && !errors.As(err, &versionError{}) {
		return nil, nil, err
	}
	keyErr := e.trackKey(c)
	if keyErr != nil {
		return nil, nil, keyErr
	}
	take, reply := e.assign(ctx, h)
	if take != nil && h.purpose == forCallBack {
		return c, take, nil // the caller's own hello is the reply
	}

	reply.plaintext = e.allowsPlaintext(h)
	reply.translated = noticeTranslation(c, h)
	var moved bool
	reply.ends, moved = e.learnPeersOutside(c, h)
	reply.undialable = reply.undialable || moved // a port that was forwarded at the old address leads nowhere
	writeErr := writeFrame(c, reply.encode())
	if writeErr != nil {
		return nil, take, writeErr
	}
	if take == nil {
		// Let the dialler close first: closing QUIC discards what has not been delivered.
		_, _ = c.Read(make([]byte, 1))
		return nil, nil, err
	}

	ready, err = begin(c, reply, false)
	if err != nil {
		return nil, take, nil //nolint:nilerr // the dialler has found a better path
	}
	return ready, take, nil
}

// assign decides who takes the connection that a hello opens. That is nobody if the reply refuses it.
func (e *Endpoint) assign(ctx context.Context, h hello) (taker, hello) {
	reply := e.introduce()
	reply.peerNode = h.node
	reply.peerBundle = h.bundle
	reply.tag = h.tag
	reply.generation = h.generation
	reply.purpose, reply.reverse, reply.relay = h.purpose, h.reverse, h.relay

	// Only a side connection may be for whoever listens here. A probe, which names no peer either, must hear why links would be refused.
	forThisNode := h.peerNode == e.config.Node || h.peerNode == "" && h.purpose == forSide
	if !forThisNode || h.node == e.config.Node {
		reply.verdict = refused
		reply.reason = cmp.Or(e.whyClosed(), fmt.Sprintf("this address belongs to node %q", e.config.Node))
		return nil, reply
	}

	reply.undialable = e.noteGreeting(h)
	if h.purpose == forLink {
		return e.place(h, reply)
	}
	take, err := e.takerFor(ctx, h)
	if err != nil {
		reply.verdict, reply.reason = refused, fmt.Sprintf("%.*s", maxReason, err)
	}
	return take, reply
}

// takerFor is for connections that are no part of a bundle.
func (e *Endpoint) takerFor(ctx context.Context, h hello) (taker, error) {
	closed := e.whyClosed()
	if closed != "" {
		return nil, errors.New(closed)
	}
	switch h.purpose {
	case forSide:
		return takeOnly(func(c *tlsConn) { e.offerSide(c, h.node) }), nil
	case forAnchor:
		return e.admitAnchor(h)
	case forCallBack:
		return e.calls.answered(h)
	case forLeg:
		return e.admitLeg(ctx, h)
	case forCheck:
		return takeOnly(e.answerCheck), nil
	default:
		return nil, fmt.Errorf("purpose %d is unknown", h.purpose)
	}
}

// takeOnly makes a taker for one type of connection, and closes any other.
func takeOnly[C conn](take func(C)) taker {
	return func(c conn) {
		wanted, ok := c.(C)
		if ok {
			take(wanted)
		} else if c != nil {
			c.Close()
		}
	}
}

// place finds the bundle that a hello names, and replaces the one that it proves to be over.
func (e *Endpoint) place(h, reply hello) (taker, hello) {
	p := e.lockPeerInOrder(h.node)
	defer p.ordering.Unlock()
	reply.verdict, reply.reason = e.judge(p, h)
	if reply.verdict != welcome {
		p.mu.Unlock()
		return nil, reply
	}

	var superseded error
	if p.bundle != nil && p.bundle.theirs != 0 && p.bundle.theirs != h.bundle {
		superseded = p.bundle.whyGone(h)
		p.bundle.end()
	}
	b := e.bundleFor(p)
	// A hello that only repeats them may be late, and must not undo newer ones from SetPeer.
	if len(h.addresses) > 0 && !slices.Equal(h.addresses, b.theirAddresses) {
		p.setAddresses(h.addresses)
	}
	b.theirAddresses = h.addresses
	b.theirs, b.theirIncarnation, reply.bundle = h.bundle, h.incarnation, b.id
	p.mu.Unlock()

	if superseded != nil {
		e.handler.Down(h.node, superseded)
	}
	h.plaintext = e.allowsPlaintext(h)
	return func(c conn) {
		if c != nil {
			p.mu.Lock()
			defer p.mu.Unlock()
			b.attach(c, h, nil)
		}
	}, reply
}

// allowsPlaintext never lets a relay see what it passes on.
func (e *Endpoint) allowsPlaintext(h hello) bool {
	return h.plaintext && e.config.Plaintext && h.relay == ""
}

// whyClosed says why this node takes no new link, or nothing if it does.
func (e *Endpoint) whyClosed() string {
	if e.ctx.Err() != nil {
		return "the daemon is stopping"
	}
	busy := e.config.admit()
	if busy != nil {
		return fmt.Sprintf("the daemon of node %q is %v", e.config.Node, busy)
	}
	return ""
}

// judge needs the peer's lock.
func (e *Endpoint) judge(p *peer, h hello) (verdict, string) {
	b, closed := p.bundle, e.whyClosed()
	gone := h.peerBundle != 0 && (b == nil || b.id != h.peerBundle)
	switch {
	case closed != "" && (!gone || e.ctx.Err() != nil):
		return refused, closed
	case h.tag > maxTag:
		return refused, fmt.Sprintf("tag %d is above the limit", h.tag)
	case gone && p.lastFailure.bundle == h.peerBundle:
		return unknown, p.lastFailure.cause
	case gone:
		return unknown, ""
	case b == nil:
		return welcome, ""
	case h.incarnation == b.theirIncarnation && h.bundle < b.theirs:
		return refused, fmt.Sprintf("a newer connection with node %q is already open", h.node)
	// Another incarnation is believed only once this one is silent: it may be a second node with the same name.
	case h.incarnation != b.theirIncarnation && b.controlLink != nil && awake.Since(b.controlLink.heard) < silenceLimit:
		return refused, fmt.Sprintf("another live node is named %q", h.node)
	case b.roleOf(h.tag) == Incoming && b.incoming > 0 && e.incoming.Load() >= maxIncoming:
		return refused, "the node has reached its limit of incoming links"
	}
	return welcome, ""
}
