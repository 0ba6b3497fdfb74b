package fetch

// The fetcher's side of a fetch from another site. The keeper says of each piece who brings it into the site:
//
//	undirected ──claim──▶ this node: it is an import, asked of its publisher
//	    ▲           └───▶ a neighbour: asked of the nodes ahead in the chain, of that neighbour, then of the others
//	    └──────────────────────── none of them gives it ◀──┘
//
// Imports have a queue of their own and never wait on a neighbour, so neighbours can wait on each other's imports.

import (
	"errors"
	"slices"
)

const (
	// maxImporters share a site's crossing, and so the smallest window.
	maxImporters = maxAhead
	// importGain is a shared window in bandwidth-delay products. A piece takes one round trip to claim and one to fetch,
	// and twice that leaves room to find that the path can carry more.
	importGain = 4
)

// crossing is the part of a round that has sources abroad. The replica's owner guards it.
type crossing struct {
	undirected []int          // in rising order
	returned   []int          // to be directed again
	directed   map[int]string // by piece: the neighbour that has or brings it, or "" for an import
	neighbours []string
	avoid      []string

	imports queue
	backlog int64 // the weight of the imports that are not held yet
	window  int64 // the backlog that keeps the path busy

	claiming bool
	// broken says that the keeper or an import has failed. The round then ends as soon as it can, since neighbours may be
	// waiting for that import, and the next one knows more holders.
	broken bool
}

func newCrossing(pieces []int, limits Limits) *crossing {
	// The first claim is small, so that even a small version is shared among nodes that start together.
	return &crossing{undirected: pieces, directed: map[int]string{}, window: limits.MinWindow / maxImporters}
}

// setWindow takes what a source has measured. Its window is for a path that the node has to itself. Neighbours that each
// asked for as much would overfill the path that they share, and send chunks twice. So they go by what it carries for each.
func (c *crossing) setWindow(m measures, limits Limits) {
	c.window = m.window
	if len(c.neighbours) > 0 {
		c.window = min(m.window, max(limits.MinWindow/maxImporters, importGain*m.bandwidthDelay))
	}
}

func (c *crossing) isImport(piece int) bool {
	source, directed := c.directed[piece]
	return directed && source == ""
}

func (c *crossing) hasUndirected() bool { return len(c.undirected)+len(c.returned) > 0 }

// NextClaim returns a claim for the chain's keeper, if one is due. Call it after each step, and give [Round.Direct] the outcome.
func (r *Round) NextClaim() (claim Claim, due bool) {
	c := r.crossing
	if c == nil {
		return Claim{}, false
	}
	owner := r.fetch.replica.owner
	owner.Lock()
	defer owner.Unlock()
	if c.claiming || c.broken || !c.hasUndirected() || c.backlog > c.window*3/4 {
		return Claim{}, false
	}

	if len(c.returned) > 0 {
		c.undirected = slices.Concat(c.returned, c.undirected)
		slices.Sort(c.undirected)
		c.returned = nil
	}
	c.claiming = true
	return Claim{Pieces: runsOf(c.undirected), Quota: r.quota(), Avoid: slices.Clone(c.avoid)}, true
}

// runsOf describes as many of the first pieces as a claim can name.
func runsOf(pieces []int) (runs []Run) {
	for i, piece := range pieces[:min(len(pieces), maxClaimed)] {
		switch {
		case i > 0 && piece == pieces[i-1]+1:
			runs[len(runs)-1].Count++
		case len(runs) == maxRuns:
			return runs
		default:
			runs = append(runs, Run{piece, 1})
		}
	}
	return runs
}

// quota is how many pieces like the next ones fill the window.
func (r *Round) quota() (count int) {
	c := r.crossing
	for room := c.window - c.backlog; room > 0 && count < len(c.undirected); count++ {
		room -= r.fetch.replica.weight(c.undirected[count])
	}
	return count
}

// Direct takes the keeper's answer to the last claim, or the reason why there is none. Any goroutine may call it.
func (r *Round) Direct(answer Answer, err error) {
	owner := r.fetch.replica.owner
	owner.Lock()
	defer owner.Unlock()
	defer r.wake()

	c := r.crossing
	c.claiming = false
	if err == nil && !answer.fits(len(c.undirected)) {
		err = errors.New("it was asked where to get some pieces, and answered about others")
	}
	if err != nil {
		r.failure, c.broken = err, true
		return
	}

	for _, node := range answer.Neighbours {
		if len(c.neighbours) < maxNeighbours && !slices.Contains(c.neighbours, node) {
			c.neighbours = append(c.neighbours, node)
		}
		if answer.Untracked && slices.Contains(c.neighbours, node) && !slices.Contains(r.nearHolders, node) {
			r.nearHolders = append(r.nearHolders, node)
		}
	}
	for _, d := range answer.Directions {
		for _, piece := range c.undirected[:d.Count] {
			r.enqueue(piece, d.Source)
		}
		c.undirected = c.undirected[d.Count:]
	}
}

func (a Answer) fits(claimed int) bool {
	for _, d := range a.Directions {
		if d.Count <= 0 || d.Count > claimed {
			return false
		}
		claimed -= d.Count
	}
	return len(a.Directions) > 0
}

func (r *Round) enqueue(piece int, source string) {
	c := r.crossing
	c.directed[piece] = source
	if source == "" {
		c.backlog += r.fetch.replica.weight(piece)
	}
	r.queueOf(piece).add(piece)
}

// settle forgets the direction of a piece that is held, or that none of its candidates has given.
func (r *Round) settle(piece int) {
	c := r.crossing
	if c.isImport(piece) {
		c.backlog -= r.fetch.replica.weight(piece)
	}
	delete(c.directed, piece)
}

// redirect follows a piece that none of its candidates has given.
func (r *Round) redirect(piece int) {
	c := r.crossing
	source := c.directed[piece]
	r.settle(piece)
	if source == "" {
		c.broken = true
		return
	}

	if !slices.Contains(c.avoid, source) {
		c.avoid = append(c.avoid, source)
	}
	delete(r.tries, piece)
	c.returned = append(c.returned, piece)
}
