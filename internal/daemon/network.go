package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"p2pd/internal/awake"
	"p2pd/internal/proto"
	"p2pd/link"
)

// A control message's first byte says which part of the daemon it is for.
const (
	forTransfers byte = iota + 1
	forGroups
	forCollectives
	forPeers
	forStore
)

// maxScratch is the most that is kept of the buffer in which that byte is put in front.
const maxScratch = 64 << 10

// bundle is what the links and the loopback both offer.
type bundle interface {
	Send(node string, msg []byte)
	Put(node string, c link.Chunk)
	Recall(node string, key link.Key)
	Expect(node string, key link.Key, memory []byte)
	Revoke(node string, key link.Key)
	Width(node string) int
	Window(node string, chunkSize int64) int64
	Backlog(node string) int
	Unreachable(node string) error
}

// via returns the way to a node: the links, or memory for this node itself.
func (d *Daemon) via(node string) bundle {
	if node == d.config.Name {
		return d.self
	}
	return d.links
}

// tell needs d.mu.
func (d *Daemon) tell(node string, service byte, msg []byte) {
	if d.silent {
		return
	}
	d.scratch = append(append(d.scratch[:0], service), msg...)
	d.via(node).Send(node, d.scratch)
	if !slices.Contains(d.told, node) {
		d.told = append(d.told, node)
	}
	if cap(d.scratch) > maxScratch {
		d.scratch = nil
	}
}

// network is the engine's way out.
type network struct{ *Daemon }

func (n network) Send(node string, msg []byte)               { n.tell(node, forTransfers, msg) }
func (n network) Put(node string, c link.Chunk)              { n.via(node).Put(node, c) }
func (n network) Recall(node string, key link.Key)           { n.via(node).Recall(node, key) }
func (n network) Expect(node string, key link.Key, m []byte) { n.via(node).Expect(node, key, m) }
func (n network) Revoke(node string, key link.Key)           { n.via(node).Revoke(node, key) }
func (n network) Width(node string) int                      { return n.via(node).Width(node) }
func (n network) Appetite(node string, size int64) int64     { return n.via(node).Window(node, size) }
func (n network) Backlog(node string) int                    { return n.via(node).Backlog(node) }

func (n network) Unreachable(node string) error {
	return cmp.Or(n.groups.Restarting(node), n.via(node).Unreachable(node))
}

// collectiveNetwork is the collectives' way out.
type collectiveNetwork struct{ network }

func (n collectiveNetwork) Send(node string, msg []byte) { n.tell(node, forCollectives, msg) }

// peerNetwork is the questions' way out. It does not take d.mu.
type peerNetwork struct{ *Daemon }

func (n peerNetwork) Backlog(node string) int       { return n.via(node).Backlog(node) }
func (n peerNetwork) Unreachable(node string) error { return n.via(node).Unreachable(node) }

func (n peerNetwork) Send(node string, msg []byte) {
	n.via(node).Send(node, append([]byte{forPeers}, msg...))
	n.links.Flush(node)
}

// handler is the way in.
type handler struct{ *Daemon }

func (h handler) Message(node string, msg []byte) {
	if msg[0] == forPeers {
		if err := h.peers.Message(node, msg[1:]); err != nil {
			h.warnings.Warn("ignored a message", "peer", node, "cause", err)
		}
		return
	}
	h.mu.Lock()
	defer h.unlock()
	var err error
	switch msg[0] {
	case forTransfers:
		err = h.engine.Message(node, msg[1:])
	case forGroups:
		err = h.groups.Message(awake.Now(), node, msg[1:])
	case forCollectives:
		err = h.collectives.Message(node, msg[1:])
	case forStore:
		err = h.flows.Message(node, msg[1:])
	default:
		err = fmt.Errorf("unknown service %d", msg[0])
	}
	if err != nil {
		h.warnings.Warn("ignored a message", "peer", node, "cause", err)
	}
}

func (handler) Arriving(string, link.Key, int) bool { return false }

// Refused is never called, since no handler says that it wants a chunk for which it has no memory.
func (handler) Refused(string, link.Key) {}

func (h handler) Sent(node string, key link.Key) {
	if isPiece(key) {
		h.flows.Sent(node, key)
		return
	}
	h.mu.Lock()
	defer h.unlock()
	if h.bench != nil && h.bench.transfer == key.Flow {
		h.bench.sent(key)
	} else {
		h.engine.Sent(node, key)
		h.collectives.Sent(node, key)
	}
}

func (h handler) Landed(node string, key link.Key) {
	if isPiece(key) {
		h.flows.Landed(node, key)
		return
	}
	h.mu.Lock()
	defer h.unlock()
	h.engine.Landed(key)
	h.collectives.Landed(key)
}

func (h handler) Down(node string, cause error) {
	h.mu.Lock()
	defer h.unlock()
	held := h.groups.SharesGroup(node)
	h.groups.Down(awake.Now(), node, cause, errors.Is(cause, link.ErrRestarted))
	if held && !h.groups.SharesGroup(node) {
		h.warnings.Warn("lost a node that held ranks", "peer", node, "cause", cause)
	}
	h.collectives.Down(node, cause)
	h.flows.Down(node, cause)
	h.peers.Down(node, cause)
	if h.bench != nil && h.bench.node == node {
		h.bench.finish(proto.PeerLost, cause.Error())
	}
}
