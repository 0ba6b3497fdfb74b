package transfer

import (
	"fmt"
	"maps"
	"slices"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

// Rank is one session's place in one group.
type Rank struct {
	rankID
	session *Session
	stream  *trace.Stream
	nodes   []string // by rank

	peers  map[int]*peer
	match  matcher
	stored int
	gone   map[int]*loss   // ranks that are no more
	away   map[string]bool // nodes that are restarting
	closed bool
	broken *loss // why a receive from any source can no longer be trusted to end

	ledgerRuns int // of all peers
	lingering
}

// loss is why operations with a rank fail. That rank is the culprit, unless the whole group has failed for the sake of another.
type loss struct {
	reason  string
	culprit proto.Culprit
}

// peer is what a rank has in flight with one other rank.
type peer struct {
	sends  map[uint64]*send  // by sequence number
	offers map[uint64]*offer // matched or not, by sequence number
	out    *flow.SendPipe
	in     *flow.ReceivePipe

	recovery
}

// Open gives a session the rank that the stream names. nodes holds each rank's node.
func (s *Session) Open(stream *trace.Stream, nodes []string) *Rank {
	r := s.newRank(stream, nodes)
	s.engine.ranks.Store(r.rankID, r)
	return r
}

func (s *Session) newRank(stream *trace.Stream, nodes []string) *Rank {
	return &Rank{
		rankID: rankID{stream.Epoch, stream.Rank}, session: s, stream: stream, nodes: nodes,
		peers: map[int]*peer{}, gone: map[int]*loss{}, away: map[string]bool{},
	}
}

// Close ends the rank's operations for the given reason. The others learn of it through Gone.
func (r *Rank) Close(reason string) {
	s := r.session
	s.engine.ranks.CompareAndDelete(r.rankID, r)

	s.owner.Lock()
	defer s.owner.Unlock()
	r.closed = true
	r.release()
	for _, op := range inOrder(s.sends) {
		if op.rank == r {
			op.finish(proto.Cancelled, reason)
		}
	}
	for _, op := range inOrder(s.recvs) {
		// The client may yet drain the slots of one that was handed over, and take it for a success.
		if op.rank == r && !op.handedOver {
			op.finish(proto.Cancelled, reason)
		}
	}
	for _, rank := range slices.Sorted(maps.Keys(r.peers)) {
		r.peers[rank].discardUnmatched()
	}
}

// Gone fails what depends on another rank, now and later. orderly says that it left of its own accord.
func (r *Rank) Gone(rank int, cause string, orderly bool) {
	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	r.markGone(rank, cause, orderly)
}

// Fail is Gone for all other ranks at once.
func (r *Rank) Fail(reason string, culprit proto.Culprit) {
	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	for rank := range r.nodes {
		if rank != r.rank {
			r.cutOff(rank, &loss{reason, culprit}, false)
		}
	}
}

func (r *Rank) markGone(rank int, cause string, orderly bool) {
	if r.has(rank) {
		r.cutOff(rank, &loss{r.who(rank) + " " + cause, r.atRank(rank)}, orderly)
	}
}

func (r *Rank) cutOff(rank int, why *loss, orderly bool) {
	if r.gone[rank] != nil {
		return
	}
	r.gone[rank] = why
	if p := r.peers[rank]; p != nil {
		p.fail(why)
		r.settle(rank)
	}

	othersGone := len(r.gone) >= len(r.nodes)-1
	if r.broken == nil && (!orderly || othersGone) {
		r.broken = why
	}
	for _, op := range inOrder(r.session.recvs) {
		hopeless := op.peer == rank || op.peer == proto.AnySource && r.broken != nil
		if op.rank == r && op.offer == nil && hopeless {
			op.finishBlaming(why.culprit, proto.PeerLost, why.reason)
		}
	}
}

func (p *peer) fail(why *loss) {
	for _, op := range inOrder(p.sends) {
		op.finishBlaming(why.culprit, proto.PeerLost, why.reason)
	}
	p.discardUnmatched()
	for _, o := range inOrder(p.offers) {
		if !o.recv.handedOver { // otherwise the client has every byte, and will say so
			o.recv.finishBlaming(why.culprit, proto.PeerLost, why.reason)
		}
	}
}

func (p *peer) discardUnmatched() {
	for _, o := range p.offers {
		if o.recv == nil {
			o.discard()
		}
	}
}

// tell sends a peer a message that opens no flow.
func (r *Rank) tell(rank int, k kind, seq uint64) {
	owner := r.session.owner
	m := message{kind: k, epoch: r.epoch, src: r.rank, dst: rank, seq: seq}
	owner.Send(r.nodes[rank], flow.Messages, flow.Encode(owner, m))
}

func (r *Rank) has(rank int) bool { return rank >= 0 && rank < len(r.nodes) }

func (r *Rank) who(rank int) string { return fmt.Sprintf("rank %d on node %q", rank, r.nodes[rank]) }

// atRank returns nobody for a receive from any source.
func (r *Rank) atRank(rank int) proto.Culprit {
	if !r.has(rank) {
		return proto.Culprit{}
	}
	return proto.AtRank(rank, r.nodes[rank])
}

func (r *Rank) peer(rank int) *peer {
	p := r.peers[rank]
	if p == nil {
		s := r.session
		p = &peer{sends: map[uint64]*send{}, offers: map[uint64]*offer{}}
		p.out, p.in = s.out.NewSendPipe(r.nodes[rank], r.epoch), s.in.NewReceivePipe()
		r.peers[rank] = p
	}
	return p
}
