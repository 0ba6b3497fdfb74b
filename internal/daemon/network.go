package daemon

import (
	"cmp"
	"errors"
	"fmt"

	"p2pd/internal/flow"
	"p2pd/link"
)

// A control message's first byte says which part of the daemon it is for.
const (
	forFlows        = flow.Service
	forGroups  byte = 2
	forPeers   byte = 3
	forElastic byte = 4
)

// bundle is what the links and the loopback both offer.
type bundle interface {
	flow.Network
	Watch(node string, on bool)
	Open(node string)
}

// network is the way to any node: the links, or memory for this node itself.
type network struct{ *Daemon }

func (n network) via(node string) bundle {
	if node == n.config.Name {
		return n.self
	}
	return n.links
}

func (n network) Flush(node string)                          { n.via(node).Flush(node) }
func (n network) Put(node string, c link.Chunk)              { n.via(node).Put(node, c) }
func (n network) Recall(node string, key link.Key)           { n.via(node).Recall(node, key) }
func (n network) Expect(node string, key link.Key, m []byte) { n.via(node).Expect(node, key, m) }
func (n network) Revoke(node string, key link.Key)           { n.via(node).Revoke(node, key) }
func (n network) Width(node string) int                      { return n.via(node).Width(node) }
func (n network) Window(node string, size int64) int64       { return n.via(node).Window(node, size) }
func (n network) InFlight(node string) int64                 { return n.via(node).InFlight(node) }
func (n network) BandwidthDelay(node string) int64           { return n.via(node).BandwidthDelay(node) }
func (n network) Backlog(node string) int                    { return n.via(node).Backlog(node) }
func (n network) Open(node string)                           { n.via(node).Open(node) }
func (n network) Unreachable(node string) error              { return n.via(node).Unreachable(node) }
func (n network) Silence()                                   { n.silent.Store(true) }

func (n network) Send(node string, msg []byte) {
	if !n.silent.Load() {
		n.via(node).Send(node, msg)
	}
}

// flowNetwork is the flows' way out.
type flowNetwork struct{ network }

func (n flowNetwork) Unreachable(node string) error {
	return cmp.Or(n.sessions.Restarting(node), n.network.Unreachable(node))
}

// groupNetwork is the groups' way out.
type groupNetwork struct{ network }

func (n groupNetwork) Incarnation(node string) uint64 { return n.links.Incarnation(node) }

func (n groupNetwork) Watch(node string, on bool) { n.watch(byGroups, node, on) }

func (n groupNetwork) Send(node string, msg []byte) {
	n.network.Send(node, append([]byte{forGroups}, msg...))
}

// elasticNetwork is the elastic jobs' way out.
type elasticNetwork struct{ network }

func (n elasticNetwork) Send(node string, msg []byte) {
	n.network.Send(node, append([]byte{forElastic}, msg...))
}

// peerNetwork is the questions' way out. They are answered until the end.
type peerNetwork struct{ network }

func (n peerNetwork) Send(node string, msg []byte) {
	n.via(node).Send(node, append([]byte{forPeers}, msg...))
	n.Flush(node)
}

// handler is the way in.
type handler struct{ *Daemon }

func (h handler) Message(node string, msg []byte) {
	var err error
	switch msg[0] {
	case forFlows:
		err = h.flows.Message(node, msg[1:])
	case forGroups:
		err = h.sessions.Message(node, msg[1:])
	case forPeers:
		err = h.peers.Message(node, msg[1:])
	case forElastic:
		err = h.sessions.ElasticMessage(node, msg[1:])
	default:
		err = fmt.Errorf("unknown service %d", msg[0])
	}
	if err != nil {
		h.warnings.Warn("ignored a message", "peer", node, "cause", err)
	}
}

func (h handler) Arriving(node string, key link.Key, length int) bool {
	return h.flows.Arriving(node, key, length)
}

func (h handler) Landed(node string, key link.Key)  { h.flows.Landed(node, key) }
func (h handler) Sent(node string, key link.Key)    { h.flows.Sent(node, key) }
func (h handler) Refused(node string, key link.Key) { h.flows.Refused(node, key) }

func (h handler) Down(node string, cause error) {
	h.sessions.Down(node, cause, errors.Is(cause, link.ErrRestarted))
	h.flows.Down(node, cause)
	h.peers.Down(node, cause)
}
