package fetch

// The keeper's side of a fetch from another site. It sees to it that each piece has one importer in a site.
//
// Nothing is shared out in advance. A node claims the next few pieces whenever it has room, and gets those that no neighbour
// has taken. So nodes that start at any time and need any pieces share the crossing, each as far as its own path allows.

import (
	"errors"
	"slices"
)

const (
	// A claim names at most so many pieces, in so many runs.
	maxClaimed = 16 << 10
	maxRuns    = 256
	// maxNeighbours is how many are tried for a piece whose source has failed, before it crosses again.
	maxNeighbours = 16
)

// Claim asks where the asker is to get some pieces.
type Claim struct {
	Pieces []Run
	// Quota is how many of them it has room to import.
	Quota int
	// Avoid has the neighbours that have failed to give it what it was sent to them for.
	Avoid []string `json:",omitzero"`
}

// Run is pieces with consecutive numbers.
type Run struct{ First, Count int }

// Answer directs the first pieces of a claim. It stops short of one that the asker would have to import beyond its quota.
type Answer struct {
	Directions []Direction
	// Neighbours are other nodes of the site that have fetched the version, or are doing so.
	Neighbours []string `json:",omitzero"`
	// Untracked says that those may hold pieces of which the keeper does not know, so an import is to be tried at them first.
	Untracked bool `json:",omitzero"`
}

// Direction gives the source of a claim's next pieces: a neighbour that has them or will, or none if the asker is to import them.
type Direction struct {
	Count  int
	Source string `json:",omitzero"`
}

// Version is what a keeper needs to know of the version whose chain it has.
type Version struct {
	Pieces    int
	Publisher func(piece int) string
}

// Direct answers the claim of a node that has joined.
func (c Chain) Direct(asker string, claim Claim, v Version, isNeighbour func(node string) bool) (Answer, error) {
	place := c.placeOf(asker)
	if place < 0 {
		return Answer{}, errors.New("it does not list this node among those that are fetching the version")
	}
	pieces, err := claim.expand(v.Pieces)
	if err != nil {
		return Answer{}, err
	}

	d := c.newDirector(place, claim.Avoid, isNeighbour)
	var answer Answer
	for _, piece := range pieces {
		source := d.sourceOf(piece, v.Publisher(piece))
		if source == "" && claim.Quota <= 0 {
			break
		}
		if source == "" {
			claim.Quota--
			d.grant(piece)
		}
		answer.add(source)
	}

	for _, f := range d.neighbours[:min(len(d.neighbours), maxNeighbours)] {
		answer.Neighbours = append(answer.Neighbours, f.Node)
	}
	// The keeper knows who has imported a piece, and not who has taken it from that node.
	answer.Untracked = slices.ContainsFunc(c, func(f Follower) bool { return (f.lost || !f.Claims) && isNeighbour(f.Node) })
	return answer, nil
}

func (c Claim) expand(versionPieces int) (pieces []int, _ error) {
	for _, run := range c.Pieces {
		exists := run.First >= 0 && run.Count > 0 && run.Count <= versionPieces-run.First
		if !exists || len(pieces)+run.Count > maxClaimed {
			return nil, errors.New("the claim names too many pieces, or some that the version lacks")
		}
		for i := range run.Count {
			pieces = append(pieces, run.First+i)
		}
	}
	return pieces, nil
}

func (a *Answer) add(source string) {
	last := len(a.Directions) - 1
	if last >= 0 && a.Directions[last].Source == source {
		a.Directions[last].Count++
	} else {
		a.Directions = append(a.Directions, Direction{1, source})
	}
}

// director is a site, as one asker may use it.
type director struct {
	asker      *Follower
	isUsable   func(node string) bool
	neighbours []*Follower // latest first
	suppliers  []*Follower // those of them that hold or import anything
	avoided    []*Follower
	// leader, if there is one, is a neighbour that will have every piece that the asker wants, so that the asker imports none.
	leader string
}

func (c Chain) newDirector(place int, avoid []string, isNeighbour func(node string) bool) *director {
	d := &director{asker: &c[place]}
	d.isUsable = func(node string) bool {
		return node != d.asker.Node && isNeighbour(node) && !slices.Contains(avoid, node)
	}
	for i := range slices.Backward(c) {
		f := &c[i]
		if slices.Contains(avoid, f.Node) {
			d.avoided = append(d.avoided, f)
		}
		if !d.isUsable(f.Node) {
			continue
		}
		d.neighbours = append(d.neighbours, f)
		if len(f.Held)+len(f.imports) > 0 {
			d.suppliers = append(d.suppliers, f)
		}
	}
	d.leader = d.chooseLeader(c.ahead(place, d.isUsable))
	return d
}

// chooseLeader never names a node that could wait on the asker: it is ahead in the chain, or has a base while the asker has none.
func (d *director) chooseLeader(ahead []Follower) string {
	// More importers would add connections and no speed, and a node that does not claim will bring every piece anyway.
	enoughImporters := len(ahead) == maxAhead || slices.ContainsFunc(ahead, func(f Follower) bool { return !f.Claims })
	if enoughImporters {
		return ahead[0].Node
	}

	// A node with a base imports differences, which are far smaller than the pieces.
	for _, f := range d.neighbours {
		if d.asker.Base == 0 && f.Base != 0 && f.Wants == d.asker.Wants {
			return f.Node
		}
	}
	return ""
}

// sourceOf returns "" if the asker is to import the piece.
func (d *director) sourceOf(piece int, publisher string) string {
	if d.asker.imports.has(piece) {
		return "" // Neighbours may be waiting on it already, so it must not wait on them.
	}
	if d.isUsable(publisher) {
		return publisher
	}
	if d.leader != "" {
		return d.leader
	}
	for _, f := range d.suppliers {
		if f.Held.has(piece) || f.imports.has(piece) {
			return f.Node
		}
	}
	return ""
}

// grant makes the asker a piece's importer, in place of any that has failed it.
func (d *director) grant(piece int) {
	for _, f := range d.avoided {
		f.imports.remove(piece)
	}
	d.asker.imports.add(piece)
}
