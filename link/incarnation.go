package link

// Incarnation returns the run of the peer with which this node has a bundle, or 0 if it has none.
// A bundle with a run that has ended fails, with all that it holds, when it is next used.
func (e *Endpoint) Incarnation(peer string) (incarnation uint64) {
	e.ifOpen(peer, func(b *bundle) { incarnation = b.theirIncarnation })
	return incarnation
}
