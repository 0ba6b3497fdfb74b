package fetch

import "p2pd/internal/flow"

// RenewalInterval lets two renewals in a row be late before a source takes a reservation for abandoned.
const RenewalInterval = AbandonedAfter / 3

// Reservation makes other nodes keep a version, and a base, while this one fetches it.
//
// It is a flow from each that wants no piece. A round's flows would not do: it gives one up whenever its source is slow
// to answer, and the source would then let the version go.
type Reservation struct {
	owner   *flow.Owner
	request request
	nodes   []string
	flows   map[string]*idleFlow
}

// Reserve starts a reservation, which must be renewed until it is released. A base of 0 is none.
func (n *Node) Reserve(nodes []string, version, base uint64) *Reservation {
	r := &Reservation{owner: n.layer.NewOwner(), request: request{version: version, base: base}, flows: map[string]*idleFlow{}}
	for _, node := range nodes {
		if node != n.name {
			r.nodes = append(r.nodes, node)
		}
	}
	r.Renew()
	return r
}

// Renew shows that the fetcher is still there, and asks again wherever a flow has ended.
func (r *Reservation) Renew() {
	r.owner.Lock()
	defer r.owner.Unlock()
	for _, node := range r.nodes {
		f := r.flows[node]
		if f != nil && f.IsOpen() {
			f.Tell(flow.Encode(r.owner, want(nil)))
			continue
		}
		f = &idleFlow{}
		f.Request(r.owner, f, node, flow.Weights, 0, flow.Encode(r.owner, r.request))
		r.flows[node] = f
	}
}

// Release ends the reservation, after which Renew does nothing.
func (r *Reservation) Release() {
	r.owner.Lock()
	defer r.owner.Unlock()
	for _, node := range r.nodes {
		r.flows[node].Finish(flow.Outcome{})
	}
	r.nodes = nil
}

// idleFlow is a flow that expects no chunk, and its own sink.
type idleFlow struct{ flow.In }

func (*idleFlow) Landed(int64)             {}
func (*idleFlow) Demanded()                {}
func (*idleFlow) Heard([]byte) error       { return nil }
func (f *idleFlow) Withdrawn(flow.Outcome) { f.Finish(flow.Outcome{}) }
func (f *idleFlow) Lost(error)             { f.Finish(flow.Outcome{}) }
