package rendezvous

// A rank is gone when it leaves, or when its node is given up. Each node keeps a log of that.
//
// In a small group a node tells every peer of its own ranks, and judges for itself which peers are lost. In a large one it
// tells its neighbours all that it learns, in batches, and they tell theirs. Nodes whose ranks have left go on passing
// news along the tree, so that the last rank does not have to look for it.

import (
	"errors"
	"slices"
	"syscall"
	"time"
)

const (
	// indirectDelay holds back a departure that was heard from a third node. When a large group closes,
	// most ranks have left by then, and so need not each be told of all the others.
	indirectDelay = time.Second

	// A large group's batches are spaced ever wider while news keeps coming, so that closing it takes few of them.
	minSpacing, maxSpacing = 10 * time.Millisecond, time.Second

	// reachStep is how many more neighbours a node takes on each side of the ring for each that it has lost.
	reachStep = 2

	leftOrderly = "has left the group"
)

// departure is some ranks that went for one reason.
type departure struct {
	ranks   []int
	cause   string
	orderly bool
	lost    bool  // their node did not say so: another gave it up
	source  *peer // who told this node, if anyone
}

// departures is what a group knows of the ranks that have gone.
type departures struct {
	log     []*departure // each rank is in at most one
	entries []*departure // by rank: its place in the log, if it has one
	applied rankSet      // those that the data path has been told of

	spreading *timer
	spreadAt  time.Time // when the last batch left
	spacing   time.Duration
}

// record adds to the log those of the ranks that are not in it.
func (g *group) record(d *departure) {
	if g.entries == nil {
		g.entries = make([]*departure, g.roster.size())
	}
	entry := *d
	entry.ranks = nil
	for _, rank := range d.ranks {
		if g.entries[rank] == nil {
			g.entries[rank] = &entry
			g.holder(rank).unreported--
			entry.ranks = append(entry.ranks, rank)
		}
	}
	if len(entry.ranks) > 0 {
		g.log = append(g.log, &entry)
	}
}

// apply takes ranks that are in the log for gone. It may be repeated.
func (g *group) apply(ranks []int) {
	for _, rank := range ranks {
		if g.applied.has(rank) {
			continue
		}
		g.applied.set(rank, true)
		d, p := g.entries[rank], g.holder(rank)

		if len(g.ranks) > 0 {
			if p.state == peerAway {
				g.collectives().Forsake(rank, d.cause)
			}
			g.collectives().Gone(rank, d.cause)
		}
		for _, r := range g.ranks {
			// The holder hears first, so that a client whose message fails can already tell how the rank went.
			if r.claim.formed {
				r.holder.Gone(Departure{rank, d.cause, d.orderly})
			}
			r.path.Messages.Gone(rank, d.cause, d.orderly)
		}

		p.ranks--
		if p.ranks == 0 {
			g.retire(p, d)
		}
	}
}

// retire follows the departure of a peer's last rank.
func (g *group) retire(p *peer, last *departure) {
	// If only others say so, the peer may be alive, and still count on this node.
	isIndirect := last.source != nil && last.source != p
	if isIndirect && !last.orderly && p.neighbour && g.state != Ended {
		g.tell(p, message{kind: kindGone, departures: []*departure{last}})
	}

	if last.lost {
		g.setState(p, peerLost)
	} else {
		g.setState(p, peerLeft)
	}
}

// departed returns the departures that have been applied.
func (g *group) departed() []Departure {
	var all []Departure
	for rank, d := range g.entries {
		if g.applied.has(rank) {
			all = append(all, Departure{rank, d.cause, d.orderly})
		}
	}
	return all
}

// drop takes ranks for gone at once, on this node's own judgement.
func (g *group) drop(d *departure) {
	g.record(d)
	g.apply(d.ranks)
	g.spreadSoon()
}

// giveUp drops the ranks of a peer that has not said that they have left.
func (g *group) giveUp(p *peer, cause string) {
	// Nodes fail together, and finding each takes the grace. So look further along the ring after every loss.
	g.reach += reachStep
	g.drop(&departure{ranks: g.roster.ranksOf(p.number), cause: cause, lost: true})
}

func (g *group) leave(r *Rank, cause string, orderly bool) {
	g.ranks = slices.DeleteFunc(g.ranks, func(other *Rank) bool { return other == r })
	g.record(&departure{ranks: []int{r.claim.rank}, cause: cause, orderly: orderly})
	if !g.state.forming() {
		g.announceDepartures()
		g.settle()
	}
}

// announceDepartures tells everyone of the ranks that have left this node.
func (g *group) announceDepartures() {
	// The ranks that stay here hear of it by message too, which puts it behind what the leaver last sent them.
	if len(g.ranks) > 0 || g.state == Resuming {
		g.sendNews(g.self, g.isOwn)
	}
	g.spreadSoon()
}

func (g *group) isOwn(d *departure) bool { return g.holder(d.ranks[0]) == g.self }

func (g *group) spreadSoon() {
	if g.state.forming() || len(g.log) == 0 || g.spreading.pending() {
		return
	}
	gs := g.groups
	wait := g.spreadAt.Add(g.spacing).Sub(gs.now)
	if !g.roster.large() || wait <= 0 {
		g.spread()
		return
	}
	g.spreading = gs.after(wait, g.spread)
}

func (g *group) spread() {
	if !g.roster.large() {
		for _, p := range g.neighbours {
			g.sendNews(p, g.isOwn)
		}
		return
	}

	now := g.groups.now
	if now.Sub(g.spreadAt) > 2*maxSpacing {
		g.spacing = 0
	}
	g.spacing = min(max(2*g.spacing, minSpacing), maxSpacing)
	g.spreadAt = now

	anyoneLeft := slices.ContainsFunc(g.peers, func(p peer) bool { return p.unreported > 0 })
	for number := range g.peers {
		p := &g.peers[number]
		inTree := g.roster.adjacent(g.self.number, number) && p.state != peerLost
		if anyoneLeft && (inTree || p.neighbour && g.state != Ended) {
			g.relay(p)
		}
	}
}

func (g *group) relay(p *peer) {
	g.sendNews(p, func(d *departure) bool { return d.source != p })
}

// sendNews sends a peer the wanted entries of those that it has not been sent.
func (g *group) sendNews(p *peer, wanted func(*departure) bool) {
	var news []*departure
	for _, d := range g.log[p.told:] {
		if wanted(d) {
			news = append(news, d)
		}
	}
	p.told = len(g.log)
	if len(news) > 0 {
		g.tell(p, message{kind: kindGone, departures: news})
	}
}

func (g *group) heardGone(p *peer, news []*departure) {
	indirect := g.learn(p, news)
	if g.state == Ended {
		g.apply(indirect)
	} else if len(indirect) > 0 {
		g.pingLeavers(indirect)
		g.applyLater(indirect)
	}

	// The peer takes this node for its neighbour, and must learn that it should look for another.
	misdirected := p.state == peerLost || g.state == Ended && p.unreported > 0 && !g.roster.adjacent(g.self.number, p.number)
	if misdirected && g.roster.large() {
		g.relay(p)
	}
}

// pingLeavers keeps news from a third node from overtaking the last messages of ranks that have left, which would fail operations
// that have succeeded. Those messages are the outcomes of sends, and what a neighbour in the tree said of collectives.
func (g *group) pingLeavers(ranks []int) {
	considered := map[*peer]bool{g.self: true}
	for _, rank := range ranks {
		p := g.holder(rank)
		if considered[p] || g.entries[rank].lost {
			continue
		}
		considered[p] = true

		sending := slices.ContainsFunc(g.ranks, func(r *Rank) bool { return r.path.Messages.Sending(p.node) })
		if sending || g.roster.adjacent(g.self.number, p.number) {
			g.ping(p)
		}
	}
}

func (g *group) applyLater(ranks []int) {
	g.groups.after(indirectDelay, func() {
		var due, held []int
		for _, rank := range ranks {
			p := g.holder(rank)
			mayBeTalking := p.pings > 0 && !g.entries[rank].lost && !g.groups.hasNoDaemon(p.node)
			if mayBeTalking && g.state != Ended {
				held = append(held, rank)
			} else {
				due = append(due, rank)
			}
		}

		g.apply(due)
		g.settle()
		if len(held) > 0 {
			g.applyLater(held)
		}
	})
}

// hasNoDaemon reports whether a node's host says that nothing listens there.
func (gs *Groups) hasNoDaemon(node string) bool {
	return errors.Is(gs.network.Unreachable(node), syscall.ECONNREFUSED)
}

// learn records what a peer says, and applies what that says of its own ranks. It returns the others.
func (g *group) learn(p *peer, news []*departure) (indirect []int) {
	if p.state == peerLost {
		return nil
	}
	for _, d := range news {
		if d.orderly {
			g.evictLeavers(d)
		} else if slices.ContainsFunc(d.ranks, g.isHere) {
			g.disowned(p, d.cause)
			return indirect
		}
	}

	var own []int
	for _, d := range news {
		d.source = p
		g.record(d)
		for _, rank := range d.ranks {
			if g.holder(rank) == p {
				own = append(own, rank)
			} else if !g.applied.has(rank) {
				indirect = append(indirect, rank)
			}
		}
	}
	g.apply(own)
	g.spreadSoon()
	return indirect
}

// evictLeavers ends ranks that had left under an earlier daemon, and are back only because that did not confirm it.
func (g *group) evictLeavers(d *departure) {
	for _, r := range slices.Clone(g.ranks) {
		if slices.Contains(d.ranks, r.claim.rank) {
			g.evict(r, Departure{r.claim.rank, d.cause, d.orderly})
		}
	}
}

// disowned follows the news that a peer takes this node's ranks for gone.
func (g *group) disowned(by *peer, cause string) {
	verdict := &departure{cause: "had given this node up: for it, this rank " + cause, lost: true}
	if !g.roster.large() {
		verdict.ranks = g.roster.ranksOf(by.number)
		g.drop(verdict)
		return
	}

	// In a large group the news reaches everyone, so this node is alone from now on.
	for rank := range g.roster.size() {
		if g.holder(rank) != g.self {
			verdict.ranks = append(verdict.ranks, rank)
		}
	}
	g.record(verdict)

	// That verdict must not spread. All that this node has left to say is that it has gone.
	g.log = []*departure{{ranks: g.roster.ranksOf(g.self.number), cause: cause, lost: true}}
	for number := range g.peers {
		g.peers[number].told = 0
	}
	g.self.told = len(g.log)
	g.spread()
	g.apply(verdict.ranks)
}
