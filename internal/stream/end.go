package stream

import (
	"cmp"
	"fmt"
	"time"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/ring"
	"p2pd/internal/shm"
)

// State is how far an end has got. The package's comment has the diagram.
type State string

// The states.
const (
	Connecting   State = "connecting"
	Attaching    State = "attaching"
	Connected    State = "connected"
	Reconnecting State = "reconnecting"
	HalfClosed   State = "half-closed"
	over         State = "over"
)

// closedOrderly is a farewell. Each completes a sentence about the end that says it.
const closedOrderly = "has closed the stream"

// role is what a sender and a receiver do differently. Its methods need the end's lock.
type role interface {
	// begin follows the client's open.
	begin()
	// start sets the bytes moving, if the flow and the ring are both there.
	start()
	// look follows the client's reads or writes.
	look()
	// close ends the stream as a client does.
	close(farewell string)
	// reconnect follows the loss of the flow.
	reconnect()

	// These three close the flow. The first two tell the other end.
	pause(wait time.Duration)
	abortFlow(why flow.Outcome)
	closeFlow()

	// describe fills in the role's part.
	describe(*Info)
}

// end is what a sender and a receiver share.
type end struct {
	engine  *Engine
	session *Session
	owner   *flow.Owner
	role    role
	op      uint64
	id      id
	self    identity

	// The engine's lock guards these.
	number  uint64
	charged int64  // against the client's budget for rings
	watched string // a node

	// The owner's lock guards the rest.
	client  Client // nil once it has been told of the end, or has gone
	state   State
	met     bool
	peer    identity
	mapping *shm.Mapping
	ring    ring.Stream

	deadline timer
	trouble  string     // why it is not connected
	outcome  proto.Code // its first failure
}

func byNumber(a, b *end) int { return cmp.Compare(a.number, b.number) }

// locked runs act under the lock, unless the end is over.
func (n *end) locked(act func()) {
	n.owner.Lock()
	defer n.owner.Unlock()
	if n.state != over {
		act()
	}
}

// report tells whoever watches the engine.
func (n *end) report() {
	changed := n.engine.config.Changed
	if changed != nil {
		info := n.info()
		info.Outcome = n.outcome
		changed(info)
	}
}

// timer is one pending call, which a later one replaces.
type timer struct {
	stop   func()
	serial int
}

func (t *timer) cancel() {
	t.serial++
	if t.stop != nil {
		t.stop()
	}
}

// after runs act under the end's lock.
func (n *end) after(t *timer, delay time.Duration, act func()) {
	t.cancel()
	serial := t.serial
	t.stop = n.engine.config.After(delay, func() {
		n.locked(func() {
			if t.serial == serial { // Otherwise it was cancelled while it waited for the lock.
				act()
			}
		})
	})
}

// giveUpAfter fails the end unless it is connected by then.
func (n *end) giveUpAfter(wait time.Duration) {
	n.after(&n.deadline, wait, func() {
		what := "was lost, and was not back"
		if !n.met {
			what = "could not be reached"
		}
		n.fail(fmt.Sprintf("%s %s within %v: %s", n.peerName(), what, wait, n.trouble))
	})
}

func (n *end) peerName() string {
	if n.met {
		return n.peer.String()
	}
	return fmt.Sprintf("the receiver on node %q", n.peer.node)
}

// meet asks the client for its ring.
func (n *end) meet(peer identity) {
	n.met, n.peer = true, peer
	if n.client != nil {
		n.client.Met(proto.Met{Op: n.op, Size: peer.size, Peer: peer.String(), Record: peer.Append(nil)})
		n.owner.FlushLater(n.client)
	}
}

// linked notes that both daemons have the flow. The links tell of the other end's loss from here on.
func (n *end) linked() {
	n.state, n.trouble = Attaching, ""
	n.deadline.cancel()
}

// awaitReturn follows the loss of the flow to a restart.
func (n *end) awaitReturn(wait time.Duration, trouble string) {
	n.state, n.trouble = Reconnecting, trouble
	if !n.met {
		n.state = Connecting
	}
	n.giveUpAfter(wait)
	n.role.reconnect()
}

// Paused implements flow.StreamEvents, as do Lost and Broken.
func (n *end) Paused(wait time.Duration) { n.awaitReturn(wait, "its daemon has stopped") }

func (n *end) Lost(cause error) {
	if n.engine.config.Network.Restarted(cause) {
		n.awaitReturn(n.engine.config.Grace, "its daemon has restarted, and the process has not returned to it")
		return
	}
	n.fail(fmt.Sprintf("%s was lost with its node: %v", n.peer, cause))
}

func (n *end) Broken(cause error) {
	n.tellEnd(proto.Failed, "the daemon cannot use this client's ring: "+cause.Error())
	n.abort("was dropped by its daemon: " + cause.Error())
}

func (n *end) cancelText() string {
	if n.state == Connected || n.trouble == "" {
		return "the stream was closed"
	}
	return fmt.Sprintf("the stream was closed while %s was awaited: %s", n.peerName(), n.trouble)
}

// tellEnd is the last that the client hears of the stream. It may be repeated.
func (n *end) tellEnd(code proto.Code, text string) {
	n.outcome = cmp.Or(n.outcome, code)
	if n.client == nil {
		return
	}
	n.session.leave(n)
	n.client.StreamEnded(proto.Done{Op: n.op, Code: code, Text: text})
	n.owner.FlushLater(n.client)
	n.client = nil
}

// finish ends a stream of which the other end needs to hear no more.
func (n *end) finish(code proto.Code, text string) {
	n.role.closeFlow()
	n.tellEnd(code, text)
	n.release()
}

// fail tells the client why the stream has ended, and the other end too if that can still hear.
func (n *end) fail(text string) {
	n.role.abortFlow(flow.Outcome{Code: proto.PeerLost, Reason: "has closed the connection after an error: " + text})
	n.finish(proto.PeerLost, text)
}

// abort ends the stream at once. The farewell is for the other end.
func (n *end) abort(farewell string) {
	n.role.abortFlow(flow.Outcome{Code: proto.PeerLost, Reason: farewell})
	n.finish(proto.OK, "")
}

// release frees all that the end holds. Its flow must have been closed.
func (n *end) release() {
	n.state = over
	n.report()
	n.deadline.cancel()
	n.session.leave(n)
	if n.mapping != nil {
		n.mapping.Close()
		n.mapping = nil
	}

	e := n.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	e.unwatch(n)
	delete(e.ends, n)
	if n.role == role(e.receivers[n.id]) {
		delete(e.receivers, n.id)
	}
}
