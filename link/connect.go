package link

// How any connection is opened, whatever it is for:
//
//	open     races the routes to a node; a bundle has its own way to choose among them, in dial.go
//	connect  gets a connection over one route: by dialling, by asking the peer to call back, or through a relay
//	greet    runs TLS and exchanges the hellos
//	begin    leaves TLS if the purpose allows; see hello.go
//
// "The dialler" is the end that wanted the connection, even where its peer made the socket.

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"p2pd/internal/awake"
)

// wrongNodeError means that an address leads to another member. Separate networks often use the same private addresses.
type wrongNodeError struct{ node string }

func (e wrongNodeError) Error() string { return fmt.Sprintf("this address belongs to node %q", e.node) }

func misdirected(err error) bool { return errors.As(err, &wrongNodeError{}) }

// refusalError is the reason with which the right node has turned a connection away.
type refusalError string

func (e refusalError) Error() string { return string(e) }

// greeting is what became of one route.
type greeting struct {
	route route
	conn  conn
	reply hello
	err   error
}

// open returns a connection for what h says, over a route of at most the given tier.
func (e *Endpoint) open(ctx context.Context, node string, h hello, worst tier) (conn, error) {
	won, err := e.reach(ctx, node, h, worst)
	if err != nil {
		return nil, err
	}
	c, err := begin(won.conn, won.reply, true)
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// openLeg returns a bare socket to a node, for a relayed connection that ends at target. It is never relayed itself.
func (e *Endpoint) openLeg(ctx context.Context, node, target string) (*tcpConn, error) {
	h := e.introduceFor(forLeg)
	h.target = target
	c, err := e.open(ctx, node, h, reverseTier)
	if err != nil {
		return nil, err
	}
	return socketOf(c), nil
}

func (e *Endpoint) introduceFor(p purpose) hello {
	h := e.introduce()
	h.purpose = p
	return h
}

// reach is open as far as the hellos.
func (e *Endpoint) reach(ctx context.Context, node string, h hello, worst tier) (greeting, error) {
	if ctx.Err() != nil {
		return greeting{}, context.Cause(ctx)
	}
	err := e.config.admit()
	if err != nil {
		return greeting{}, fmt.Errorf("the daemon of node %q is %w", e.config.Node, err)
	}
	p := e.peer(node)
	direct, err := e.directRoutes(p, []Transport{TCP})
	if err != nil {
		return greeting{}, err
	}

	// Once the direct routes have failed there may be others, so this goes on until none is new.
	h.peerNode = node
	var failed []greeting
	for {
		routes := e.untriedRoutes(p, direct, worst, failed)
		won, lost := e.race(ctx, routes, h)
		failed = append(failed, lost...)
		if ctx.Err() != nil && won.conn == nil {
			return greeting{}, context.Cause(ctx)
		}

		// A direct route that has come meanwhile, such as a tunnel, is tried before the node counts as one that cannot be dialled.
		answered := won.conn != nil || won.err != nil
		if !answered {
			direct, err = e.directRoutes(p, []Transport{TCP})
			if err != nil {
				return greeting{}, err
			}
			if len(e.untriedRoutes(p, direct, tunnelTier, failed)) > 0 {
				continue
			}
		}

		p.mu.Lock()
		if answered {
			p.reached(won.route)
		} else {
			e.noteDirectFailures(p, failed)
		}
		p.mu.Unlock()

		if answered {
			return won, won.err
		}
		if len(routes) == 0 && worst == relayedTier {
			e.awaitRelay(ctx, p, failed)
		}
		if len(routes) == 0 && len(e.untriedRoutes(p, direct, worst, failed)) == 0 {
			return greeting{}, e.explainFailures(p, failed, worst)
		}
	}
}

// untriedRoutes puts the route first that worked last.
func (e *Endpoint) untriedRoutes(p *peer, direct []route, worst tier, tried []greeting) []route {
	p.mu.Lock()
	defer p.mu.Unlock()
	routes := slices.DeleteFunc(slices.Concat(direct, e.indirectRoutes(p)), func(r route) bool {
		return r.tier() > worst || slices.ContainsFunc(tried, func(g greeting) bool { return g.route == r })
	})
	last := slices.Index(routes, p.lastRoute)
	if last > 0 {
		copy(routes[1:last+1], routes[:last])
		routes[0] = p.lastRoute
	}
	return routes
}

// race gives each route a head start over the next, and returns the first on which the node answers, be it with a refusal.
// If it answers on none, won is empty.
func (e *Endpoint) race(ctx context.Context, routes []route, h hello) (won greeting, lost []greeting) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make(chan greeting)
	try := func(r route) {
		g := e.greetPeer(ctx, r, h)
		select {
		case results <- g:
		case <-ctx.Done():
			if g.conn != nil {
				g.conn.Close()
			}
		}
	}

	for started := 0; len(lost) < len(routes); {
		var headStart <-chan time.Time
		if started < len(routes) {
			r := routes[started]
			e.workers.Go(func() { try(r) })
			started++
			headStart = time.After(stagger)
		}

		select {
		case <-ctx.Done():
			return greeting{}, lost
		case <-headStart:
		case g := <-results:
			// A call is answered once, so a call back that is refused may have lost to one that is about to win.
			final := errors.As(g.err, new(refusalError)) && h.purpose != forCallBack
			if g.err == nil || final {
				return g, lost
			}
			lost = append(lost, g)
		}
	}
	return greeting{}, lost
}

// greetPeer has a conn only if the node that h names has welcomed it.
// ctx can stop it only from connecting, since the acceptor would take a handshake that is broken off for a stranger's.
func (e *Endpoint) greetPeer(ctx context.Context, r route, h hello) greeting {
	h.reverse, h.relay = r.reverse, r.relay
	c, err := e.connect(ctx, r)
	var reply hello
	if err == nil {
		c, reply, err = e.shakeHands(e.ctx, c, h)
	}
	switch {
	case err != nil:
		return greeting{route: r, err: err}
	case reply.node != h.peerNode:
		err = wrongNodeError{reply.node}
	case reply.verdict != welcome:
		err = refusalError(reply.reason)
	default:
		return greeting{route: r, conn: c, reply: reply}
	}
	c.Close()
	return greeting{route: r, err: err}
}

// Identify asks which node of this cluster listens at an address. It opens no bundle.
func (e *Endpoint) Identify(ctx context.Context, at netip.AddrPort) (node string, incarnation uint64, err error) {
	h := e.introduce() // it names no peer, so it is refused, in a hello that says by whom
	c, reply, err := e.greet(ctx, routeTo(at, e.config.Transports[0]), h)
	if err != nil {
		return "", 0, err
	}
	return reply.node, reply.incarnation, c.Close()
}

// greet connects and exchanges hellos.
func (e *Endpoint) greet(ctx context.Context, r route, h hello) (conn, hello, error) {
	c, err := e.connect(ctx, r)
	if err != nil {
		return nil, hello{}, explainTLS(err)
	}
	return e.shakeHands(ctx, c, h)
}

// shakeHands closes c if it fails.
func (e *Endpoint) shakeHands(ctx context.Context, c conn, h hello) (conn, hello, error) {
	ctx, cancel := awake.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	disarm := context.AfterFunc(ctx, func() { c.Close() })
	reply, err := exchangeHellos(c, h)
	if !disarm() {
		err = errNoAnswer
	}
	if err == nil {
		err = e.trackKey(c)
	}
	if err != nil {
		c.Close()
		return nil, hello{}, explainTLS(err)
	}
	e.learnOwnOutside(c, reply)
	if reply.undialable {
		e.keeper.invite(awake.Now(), reply.node)
	}
	return c, reply, nil
}

func exchangeHellos(c conn, h hello) (hello, error) {
	secure, overTCP := c.(*tlsConn)
	if overTCP {
		err := secure.handshake()
		if err != nil {
			return hello{}, err
		}
		h.ends = secure.under.tcp.ends()
	}

	start := time.Now()
	err := writeFrame(c, h.encode())
	if err != nil {
		return hello{}, err
	}
	reply, err := readHello(c)
	if overTCP && err == nil {
		secure.under.tcp.adapt(reply, time.Since(start))
	}
	return reply, err
}

// connect returns a conn that is ready for TLS or, over QUIC and from a call back, has been through it.
func (e *Endpoint) connect(ctx context.Context, r route) (conn, error) {
	config := e.identity.Load().tlsConfig()
	dial := dialTCP
	switch {
	case r.kind() == Reverse:
		return e.awaitCallBack(ctx, r.peer, r.local)
	case r.kind() == Relayed:
		dial = e.dialRelayed
	case r.transport == QUIC:
		ctx, cancel := awake.WithTimeout(ctx, handshakeTimeout)
		defer cancel()
		c, err := dialQUIC(ctx, r, config, &e.workers)
		if err != nil {
			return nil, fmt.Errorf("QUIC to %v: %w", r.remote, err)
		}
		return c, nil
	}

	tcp, err := dial(ctx, r)
	if err != nil {
		return nil, err
	}
	return newTLSConn(tcp, config, tls.Client), nil
}
