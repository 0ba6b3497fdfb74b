package transfer

import (
	"fmt"

	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

// Rank is one session's place in one group.
type Rank struct {
	// OnCut, if set, hears of each rank that is cut off.
	OnCut func(rank int, cause string)

	engine  *Engine
	session *Session
	rankID
	stream *trace.Stream
	nodes  []string // by rank

	peers  map[int]*peer
	match  matcher
	stored int
	gone   map[int]string  // ranks that are no more, and why
	away   map[string]bool // nodes that are restarting
	frozen bool            // this one is
	broken string          // why a receive from any source can no longer be trusted to end
}

// peer is what a rank has in flight with one other rank.
type peer struct {
	sends   map[uint64]*send  // by sequence number
	offers  map[uint64]*offer // matched or not, by sequence number
	out, in pipe

	// matched is the last message from it that was. doubtful is the last to it that an earlier daemon may have offered.
	matched, doubtful uint64
	severed           string
}

// Open gives a session the rank that the stream names. nodes holds each rank's node.
func (s *Session) Open(stream *trace.Stream, nodes []string) *Rank {
	r := &Rank{
		engine: s.engine, session: s, rankID: rankID{stream.Epoch, stream.Rank}, stream: stream, nodes: nodes,
		peers: map[int]*peer{}, gone: map[int]string{}, away: map[string]bool{},
	}
	s.engine.ranks[r.rankID] = r
	return r
}

// Close ends the rank's operations for the given reason. The others learn of it through Gone.
func (r *Rank) Close(reason string) {
	delete(r.engine.ranks, r.rankID)
	for _, op := range inOrder(r.session.sends) {
		if op.rank == r {
			op.finish(proto.Cancelled, reason)
		}
	}
	for _, op := range inOrder(r.session.recvs) {
		// The client may yet drain the slots of one that was handed over, and take it for a success.
		if op.rank == r && !op.handedOver {
			op.finish(proto.Cancelled, reason)
		}
	}
	for _, p := range r.peers {
		for _, o := range p.offers {
			r.discard(o)
		}
	}
}

// Gone fails what depends on another rank, now and later. orderly says that it left of its own accord.
func (r *Rank) Gone(rank int, cause string, orderly bool) {
	if !r.has(rank) || r.gone[rank] != "" {
		return
	}
	reason := r.who(rank) + " " + cause
	r.gone[rank] = reason
	if p := r.peers[rank]; p != nil {
		for _, op := range inOrder(p.sends) {
			op.finish(proto.PeerLost, reason)
		}
		for _, o := range inOrder(p.offers) {
			switch {
			case o.recv == nil:
				r.discard(o)
			case !o.recv.handedOver: // otherwise the client has every byte, and will say so
				o.recv.finish(proto.PeerLost, reason)
			}
		}
	}
	if r.broken == "" && (!orderly || len(r.gone) >= len(r.nodes)-1) {
		r.broken = reason
	}
	for _, op := range inOrder(r.session.recvs) {
		if op.rank == r && op.offer == nil && (op.peer == rank || op.peer == proto.AnySource && r.broken != "") {
			op.finish(proto.PeerLost, reason)
		}
	}
}

func (r *Rank) has(rank int) bool { return rank >= 0 && rank < len(r.nodes) }

func (r *Rank) who(rank int) string { return fmt.Sprintf("rank %d on node %q", rank, r.nodes[rank]) }

func (r *Rank) peer(rank int) *peer {
	p := r.peers[rank]
	if p == nil {
		p = &peer{sends: map[uint64]*send{}, offers: map[uint64]*offer{}}
		p.out.side, p.in.side = &r.session.out, &r.session.in
		r.peers[rank] = p
	}
	return p
}
