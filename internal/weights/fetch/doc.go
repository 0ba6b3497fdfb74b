// Package fetch moves the pieces of a version from nodes that have them to a node that needs them.
//
// The fetcher requests a flow from each source, and names the pieces that the flow's chunks are to be:
//
//	Round                                             sender
//	request ── version, base ─────────────────────▶
//	want    ── the next chunks are these pieces ──▶   sends each, parks it until it has arrived here, or lacks it
//	        ◀═ the piece, or its XOR with the base ═
//	        ◀─ status: what I lack, and the window ─
//
// A file each:
//
//	replica.go      the pieces that a node holds of one version
//	chain.go        the order of the nodes that fetch a version, each of which takes pieces from those ahead
//	reservation.go  a flow with no chunks, which makes a source keep a version
//	fetch.go        which pieces must cross, and the check of each against its hash
//	round.go        which node is asked for which piece, and what follows when it lacks it, is slow, or goes
//	candidates.go   the order in which they are asked
//	crossing.go     if some are in another site: the fetcher claims pieces, and imports only those that it is given
//	claim.go        the chain's keeper gives each piece to one node of a site
//	source.go       the fetcher's end of one flow, and its window
//	sender.go       the other end
//	progress.go     how much has come, and from whom
//
// The package does no I/O, starts no goroutine and is handed the time, so a simulation can step it.
//
// Each replica has a [flow.Owner], which guards its fetch and its senders. Exported methods take that lock themselves.
// No piece is hashed or copied under it.
package fetch
