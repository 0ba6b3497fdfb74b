package rendezvous

import (
	"flag"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"
)

var (
	first = flag.Uint64("first", 0, "the first seed")
	seeds = flag.Uint64("seeds", 500, "how many seeds to run")
)

// calmDown is long enough for every deadline to pass, one after another.
const calmDown = 2 * time.Minute

// story is what one seed does to a group.
type story struct {
	*world
	size int
	// harsh allows what may cost ranks that are alive: cut links, and daemons or clients that are back late.
	harsh  bool
	period time.Duration // in which things begin
}

func simulate(seed uint64, tamper func(message) []message) *world {
	nodes, size := 1+int(seed%7), 1+int(seed/7%5)
	if seed%20 == 19 { // a tree
		nodes = fanOut + 1 + int(seed/20%8)
		size = nodes + int(seed/160%3)
	}
	s := story{world: newWorld(seed, nodes), size: size}
	s.tamper = tamper
	s.harsh = s.oneIn(3)
	s.latency = 100 * time.Microsecond << s.IntN(10)
	s.period = s.latency * time.Duration(10<<s.IntN(7))

	for _, h := range s.hosts {
		s.gossipBadly(h)
	}
	s.after(s.within(s.period), s.gossip)
	s.planClaims()
	if s.oneIn(2) { // otherwise the faults hit the forming too
		s.runFor(s.period + 10*time.Second)
	}
	s.planFaults()
	s.runFor(s.period + 3*testRestartWait)

	s.heal()
	s.checkRanksAgree()
	s.checkConflictsAreSettled()
	s.checkAGroupCanForm()
	for _, c := range s.clients {
		s.after(s.within(s.period), c.leave)
	}
	s.runFor(s.period + calmDown)
	s.useCutLinks()
	s.checkNothingIsLeft()
	return s.world
}

func (s story) planClaims() {
	order := s.Perm(len(s.hosts))
	for rank := range s.size {
		h := s.anyHost()
		if s.size > fanOut {
			h = s.hosts[order[rank%len(order)]]
		}
		s.after(s.within(s.period), func() { s.claim(h, rank, s.size, "") })
	}
	if !s.oneIn(3) {
		return
	}
	for range 1 + s.IntN(5) {
		size, token := s.size+s.IntN(4)/3, []string{"", "", "", "guess"}[s.IntN(4)]
		s.after(s.within(2*s.period), func() { s.claim(s.anyHost(), s.IntN(size), size, token) })
	}
}

func (s story) planFaults() {
	for range s.IntN(6) {
		s.after(s.within(s.period), func() { s.restart(s.anyHost()) })
	}
	for range s.IntN(4) / 2 * s.IntN(1+s.size) {
		s.after(s.within(s.period), s.withAnyClient((*client).leave))
	}
	for range 30 {
		s.after(s.within(s.period), s.withAnyClient((*client).send))
	}
	if !s.harsh {
		return
	}
	for range s.IntN(3) {
		a, b, start := s.anyHost(), s.anyHost(), s.within(s.period)
		if a != b {
			s.after(start, func() { s.cut(a, b, true) })
			s.after(start+s.within(3*testGrace), func() { s.cut(a, b, false) })
		}
	}
}

func (s story) withAnyClient(act func(*client)) func() {
	return func() {
		if len(s.clients) > 0 {
			act(s.clients[s.IntN(len(s.clients))])
		}
	}
}

func (s story) restart(h *host) {
	if h.daemon == nil {
		return
	}
	away, clientDelay := s.within(min(s.period, time.Second)), min(s.period, time.Second)
	if s.harsh && s.oneIn(3) {
		away = s.within(2 * testRestartWait)
	}
	if s.harsh && s.oneIn(3) {
		clientDelay = 2 * testGrace
	}
	comeBack := func() { s.after(away, func() { s.revive(h, clientDelay) }) }

	if s.oneIn(2) {
		s.drain(h, comeBack)
		return
	}
	s.halt(h, s.within(s.latency))
	comeBack()
}

func (s story) heal() {
	for pair := range s.cuts {
		s.cuts[pair] = false
	}
	for _, h := range s.hosts {
		s.revive(h, time.Millisecond)
	}
	s.runFor(calmDown)
	s.gossip()
	s.runFor(calmDown)
}

// useCutLinks lets a home find out that a withdrawal was lost, which it does only when the two nodes next talk.
func (s story) useCutLinks() {
	for _, a := range s.hosts {
		for _, b := range s.hosts {
			if _, wasCut := s.cuts[[2]*host{a, b}]; wasCut {
				a.daemon.send(b.name, message{kind: kindPing})
			}
		}
	}
	s.runFor(calmDown)
}

func (w *world) present() []*client {
	return slices.DeleteFunc(slices.Clone(w.clients), func(c *client) bool { return c.left })
}

// checkRanksAgree holds that every rank knows which of the others have gone, and goes on with the rest.
func (s story) checkRanksAgree() {
	present := s.present()
	for _, c := range present {
		if !c.formed {
			continue
		}
		if c.rank.State() != Running || c.path.shared.frozen {
			s.violate("%v is still %v, or frozen", c, c.rank.State())
		}
		for rank, node := range c.record.Nodes {
			i := slices.IndexFunc(present, func(other *client) bool { return other.formed && other.id() == c.id() && other.claim.Rank == rank })
			departure, gone := c.gone[rank]
			switch {
			case !strings.HasPrefix(c.record.Sites[rank], node):
				s.violate("%v has site %q for %s", c, c.record.Sites[rank], node)
			case i >= 0 && !slices.Equal(c.record.Sites, present[i].record.Sites):
				s.violate("%v and %v differ on the sites", c, present[i])
			case i < 0 && !gone:
				s.violate("%v never learned that rank %d on %s has gone", c, rank, node)
			case i >= 0 && gone && !s.harsh:
				s.violate("%v was told that %v %s", c, present[i], departure.Cause)
			case i >= 0 && gone && present[i].gone[c.claim.Rank].Cause == "":
				s.violate("%v does not know that %v has given it up", present[i], c)
			case gone:
				s.seen["gone"]++
			case c.path.away[node] || c.daemon.Restarting(node) != nil:
				s.violate("%v still waits for %s", c, node)
			}
		}
	}
}

func (s story) checkConflictsAreSettled() {
	present := s.present()
	for _, c := range present {
		if c.formed {
			continue
		}
		var missing []int
		for rank := range c.claim.Size {
			if !slices.ContainsFunc(present, func(other *client) bool { return !other.formed && other.claim.Rank == rank }) {
				missing = append(missing, rank)
			}
		}
		if len(missing) == 0 || !slices.Equal(c.rank.Missing(), missing) {
			s.violate("%v is %v and misses ranks %v, where those missing are %v", c, c.rank.State(), c.rank.Missing(), missing)
		}
		for _, other := range present {
			if other != c && other.rank.claim.objection(c.rank.claim) != "" {
				s.violate("%v waits, though it conflicts with %v", c, other)
			}
		}
	}
}

// checkAGroupCanForm closes the groups that have formed, and gives the claims that wait the ranks that they lack.
func (s story) checkAGroupCanForm() {
	for _, c := range s.present() {
		if c.formed {
			c.leave()
		}
	}
	s.runFor(calmDown)

	waiting := s.present()
	size, token := s.size, ""
	if len(waiting) > 0 {
		size, token = waiting[0].claim.Size, waiting[0].claim.Token
	}
	for rank := range size {
		if !slices.ContainsFunc(waiting, func(c *client) bool { return c.claim.Rank == rank }) {
			waiting = append(waiting, s.claim(s.anyHost(), rank, size, token))
		}
	}
	s.runFor(time.Second + 50*s.latency)
	for _, c := range waiting {
		if !c.formed || c.id() != waiting[0].id() || len(c.gone) > 0 {
			s.violate("%v is not in a whole new group: formed %v, refusal %q, gone %v", c, c.formed, c.refusal, c.gone)
		}
	}
}

func TestGroupsKeepTheirPromisesThroughFaults(t *testing.T) {
	seen := map[string]int{}
	for seed := *first; seed < *first+*seeds; seed++ {
		w := simulate(seed, nil)
		if w.violation != nil {
			t.Fatalf("seed %d: %v", seed, w.violation)
		}
		for what, count := range w.seen {
			seen[what] += count
		}
	}
	t.Log(seen)
	for _, what := range []string{"formed", "unplaced", "refused", "gone", "down", "drained", "drain waits", "resumed", "thawed"} {
		if *seeds >= 500 && seen[what] == 0 {
			t.Errorf("no seed came across %q", what)
		}
	}
}

func TestASeedAlwaysRunsTheSameWay(t *testing.T) {
	for seed := range uint64(40) {
		a, b := simulate(seed, nil), simulate(seed, nil)
		if a.posted != b.posted || !maps.Equal(a.sent, b.sent) || !maps.Equal(a.seen, b.seen) {
			t.Fatalf("seed %d ran in two ways", seed)
		}
	}
}

func TestPlantedBugsAreFound(t *testing.T) {
	for bug, tamper := range map[string]func(message) []message{
		"a node thaws without waiting for the other syncs": func(m message) []message {
			if m.kind == kindSync {
				return []message{m, {kind: kindThaw, id: m.id}}
			}
			return []message{m}
		},
		"a sync leaves out the ranks that have gone": func(m message) []message {
			if m.kind == kindSync {
				m.departures = nil
			}
			return []message{m}
		},
	} {
		var violation error
		for seed := uint64(0); seed < 2000 && violation == nil; seed++ {
			violation = simulate(seed, tamper).violation
		}
		if violation == nil {
			t.Errorf("it went unnoticed that %s", bug)
		}
		t.Logf("%s: %v", bug, violation)
	}
}
