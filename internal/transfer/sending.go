package transfer

import "slices"

// Sending reports whether a send to one of a node's ranks is pending.
// The news that such a rank has left must not overtake the send's outcome.
func (r *Rank) Sending(node string) bool {
	r.session.owner.Lock()
	defer r.session.owner.Unlock()
	return slices.ContainsFunc(r.peersOn(node), func(rank int) bool { return len(r.peers[rank].sends) > 0 })
}
