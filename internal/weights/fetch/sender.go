package fetch

import (
	"errors"
	"maps"
	"slices"
	"time"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/stripe"
)

const (
	// AbandonedAfter is how long a flow may be idle. The links do not notice a fetcher that goes while nothing is sent to it.
	AbandonedAfter = time.Minute
	// maxSenders allows for 4,096 nodes that fetch at once, each with a round and two reservations. One past it tries elsewhere.
	maxSenders = 3 * 4096
	// maxOwed is twice the pieces of the largest window, since a fetcher asks for more before the receipts are back.
	maxOwed = 32 << 10
)

// notHeld is the only reason for which a source ends a flow. The fetcher asks another node.
var notHeld = flow.Outcome{Code: proto.Aborted}

// sender is a source's end of one flow. Its replica's owner guards it.
type sender struct {
	out           flow.Out
	replica, base *Replica
	fetcher       string

	chunks  int64          // how many have been wanted
	sending int            // of those, how many the flow has
	parked  map[int]wantAt // by piece: those that are still on their way to this node
	told    measures       // as the fetcher was last told

	active     bool // something has happened since the last call of expire
	lastActive time.Time
}

// wantAt is a wanted piece, and the chunk that carries it.
type wantAt struct {
	wanted
	chunk int64
}

// accept serves a request.
func (n *Node) accept(m flow.Message) error {
	if !m.Requests() {
		return errors.New("pieces cross only in flows that their fetcher requests")
	}
	req, err := parseRequest(m.Body)
	if err != nil {
		return err
	}

	r, base := n.store.Find(req.version, req.base)
	if r == nil {
		r = &Replica{owner: n.layer.NewOwner(), closed: true}
	}
	r.owner.Lock()
	defer r.owner.Unlock()
	s := &sender{replica: r, fetcher: m.Node, parked: map[int]wantAt{}, active: true}
	s.out.Accept(r.owner, s, m)

	admitted := n.senders.Load() < maxSenders && r.attach(&r.senders, s)
	if !admitted {
		s.out.Withdraw(notHeld)
		s.out.Close()
		return nil
	}
	n.senders.Add(1)

	hasBase := base != nil && base.attach(&base.dependents, s)
	if hasBase {
		s.base = base
	}
	return nil
}

// Heard takes a want.
func (s *sender) Heard(body []byte) error {
	pieces, err := parseWant(body)
	if err != nil {
		return err
	}
	s.active = true
	if len(pieces) == 0 {
		return nil
	}

	var lacks []int64
	for _, p := range pieces {
		w := wantAt{p, s.chunks}
		s.chunks++
		hasRoom := s.sending+len(s.parked) < maxOwed
		switch {
		case hasRoom && s.replica.Has(w.piece):
			s.send(w)
		case hasRoom && w.wait && s.mayPark(w.piece):
			s.parked[w.piece] = w
		default:
			lacks = append(lacks, w.chunk)
		}
	}

	windowChanged := s.measure()
	if windowChanged || len(lacks) > 0 {
		s.report(lacks)
	}
	return nil
}

// mayPark reports whether the piece is on its way to this node. The fetcher has seen to it that no two wait for each other.
func (s *sender) mayPark(i int) bool {
	pieces := s.replica.pieces
	_, repeated := s.parked[i]
	return !repeated && i >= 0 && i < len(pieces) && pieces[i].coming
}

// measure reports whether the path needs a window that differs enough to be worth a message.
func (s *sender) measure() bool {
	n := s.replica.node
	// Twice what the links hold, because the fetcher asks in batches, and its wants take time to come.
	now := measures{window: 2 * n.layer.Path().Window(s.fetcher, n.limits.PieceSize)}
	now.bandwidthDelay = n.layer.Path().BandwidthDelay(s.fetcher)

	changed := differs(now.window, s.told.window) || differs(now.bandwidthDelay, s.told.bandwidthDelay)
	if changed {
		s.told = now
	}
	return changed
}

func differs(now, before int64) bool { return now > before+before/4 || now < before/2 }

func (s *sender) report(lacks []int64) {
	s.out.Tell(flow.Encode(s.replica.owner, status{s.told, lacks}))
}

func (s *sender) send(w wantAt) {
	r := s.replica
	c := stripe.Chunk{Data: r.Memory(w.piece), Share: r.version}
	c.Behind = int64(len(r.pieces)-1-w.piece) * r.node.limits.PieceSize
	if s.base.Has(w.counterpart) && len(s.base.Memory(w.counterpart)) == len(c.Data) {
		c.Base = s.base.Memory(w.counterpart)
	}

	s.sending++
	s.active = true
	s.out.Put(w.chunk, c)
}

// passOn sends a piece that has just arrived, if it was parked.
func (s *sender) passOn(piece int) {
	if w, parked := s.parked[piece]; parked {
		delete(s.parked, piece)
		s.send(w)
	}
}

// keepAlive sends a status if this node's own fetch is all that the fetcher waits for.
func (s *sender) keepAlive() {
	if len(s.parked) > 0 && s.sending == 0 {
		s.report(nil)
	}
}

// refuseParked follows the end of this node's own fetch.
func (s *sender) refuseParked() {
	var lacks []int64
	for _, piece := range slices.Sorted(maps.Keys(s.parked)) {
		lacks = append(lacks, s.parked[piece].chunk)
	}
	clear(s.parked)
	if len(lacks) > 0 {
		s.report(lacks)
	}
}

func (s *sender) expire(now time.Time) {
	if s.active {
		s.active = false
		s.lastActive = now
	}
	if now.Sub(s.lastActive) > AbandonedAfter {
		s.withdraw()
	}
}

// withdraw does not wait for the outcome, which a fetcher that has gone would never give.
func (s *sender) withdraw() {
	if s.out.IsOpen() {
		s.out.Withdraw(notHeld)
		s.end()
	}
}

func (s *sender) end() {
	r := s.replica
	s.out.Close()
	r.detach(&r.senders, s)
	if s.base != nil {
		s.base.detach(&s.base.dependents, s)
	}
	r.node.senders.Add(-1)
	r.node.store.SenderEnded(r)
}

func (s *sender) Sent(int64) {
	s.sending--
	s.active = true
}

func (s *sender) Finished(flow.Outcome) { s.end() }
func (s *sender) Lost(error)            { s.end() }

// The flow holds a chunk until it has credit, so these ask nothing of the sender.
func (*sender) Refused(int64) {}
func (*sender) Credited()     {}
