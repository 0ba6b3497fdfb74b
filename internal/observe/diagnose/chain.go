package diagnose

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"

	"p2pd/internal/proto"
)

const (
	// Anyone, as the start of a chain, means every rank that waits.
	Anyone = -1
	// maxTold keeps a chain short enough for an error.
	maxTold, maxRootsTold = 8, 3
)

// Trace follows the waits of a rank, or of Anyone. If its root is itself waiting in another group, that place is returned too.
func (g *Group) Trace(from int) (d proto.Diagnosis, next *Place) {
	d = proto.Diagnosis{Name: g.name, Description: g.label.Description, Ranks: g.ranks, Roots: []int{}}
	if !g.formed() {
		return g.forming(d), nil
	}
	starts := []int{from}
	if from == Anyone {
		starts = g.waiters()
	}
	if len(starts) == 0 || !g.has(starts[0]) || !g.isHeldUp(starts[0]) {
		return g.listening(d), nil
	}

	roots, before := g.search(starts, func(int) bool { return false })
	if len(roots) == 0 {
		// Everyone waits for someone, but a rank that also waits for bytes will go on when those arrive.
		starts = slices.DeleteFunc(starts, g.inTransit)
		if len(starts) == 0 {
			return d, nil
		}
		roots, before = g.search(starts, g.inTransit)
	}
	if len(roots) == 0 {
		return g.deadlocked(d, starts[0]), nil
	}

	// A fault of the network is told before any other cause.
	told := max(0, slices.IndexFunc(roots, func(rank int) bool { return g.blocked[rank] != "" }))
	roots[0], roots[told] = roots[told], roots[0]
	d.Roots = slices.Sorted(slices.Values(roots))
	d.Cause = g.tellChain(roots, before)
	if g.reports[roots[0]] != nil && !g.isStuck(roots[0]) && g.blocked[roots[0]] == "" {
		next = g.reports[roots[0]].Elsewhere
	}
	return d, next
}

func (g *Group) isHeldUp(rank int) bool {
	return len(g.ranks[rank].WaitsFor) > 0 || g.blocked[rank] != ""
}

// tellChain tells the way to the first root, and what the roots are doing.
func (g *Group) tellChain(roots []int, before map[int]int) string {
	var path []int
	for rank := roots[0]; rank != Anyone; rank = before[rank] {
		path = append(path, rank)
	}
	slices.Reverse(path)

	var told []string
	if len(path) > 1 {
		told = append(told, g.tell(path))
	}
	if g.blocked[roots[0]] != "" { // One fault blocks many ranks, and is told once.
		return strings.Join(append(told, g.explain(roots[0])), "; ")
	}
	if len(roots) > 1 {
		told = append(told, "the others are held up by "+g.list(slices.Sorted(slices.Values(roots))))
	}
	for _, rank := range slices.Backward(roots[:min(len(roots), maxRootsTold)]) { // the chain's own root comes last, as it may lead on
		told = append(told, g.explain(rank))
	}
	return strings.Join(told, "; ")
}

// deadlocked tells of ranks that wait for nothing but each other's calls.
func (g *Group) deadlocked(d proto.Diagnosis, start int) proto.Diagnosis {
	path, circle := g.circle(start)
	d.Roots = slices.Sorted(slices.Values(circle))
	d.Cause = fmt.Sprintf("%s: the waits form a circle, so one of %s must do something else first", g.tell(path), g.list(d.Roots))
	// The daemon knows what a rank has posted, not what it is blocked in.
	if i := slices.IndexFunc(circle, g.hasGoneOn); i >= 0 {
		d.Roots = []int{circle[i]}
		d.Cause = fmt.Sprintf("%s; but %s has gone on since it posted that, so it may be doing something else (last operation: %v)",
			g.tell(path), g.who(circle[i]), g.ranks[circle[i]].Last)
	}
	return d
}

func (g *Group) hasGoneOn(rank int) bool {
	return g.ranks[rank].Last != nil && g.ranks[rank].Last.State == proto.OK.String()
}

// listening tells of receives from any rank, which point at nobody.
func (g *Group) listening(d proto.Diagnosis) proto.Diagnosis {
	isForAnyRank := func(w Wait) bool { return w.Peer == proto.AnySource }
	var ranks []int
	for rank, r := range g.reports {
		if r != nil && slices.ContainsFunc(r.Waits, isForAnyRank) {
			ranks = append(ranks, rank)
		}
	}
	if len(ranks) > 0 {
		d.Cause = "a message from any rank is awaited by " + g.list(ranks)
	}
	return d
}

func (g *Group) forming(d proto.Diagnosis) proto.Diagnosis {
	for rank, r := range g.reports {
		if r == nil {
			d.Roots = append(d.Roots, rank)
		}
	}
	d.Cause = "every rank has joined, but not every node has confirmed that yet"
	if len(d.Roots) > 0 {
		d.Cause = "the group is waiting for " + g.list(d.Roots) + " to join"
	}
	return d
}

// waiters lists first those for whom nobody waits, since their chains are the longest.
func (g *Group) waiters() []int {
	awaited := map[int]bool{}
	for _, r := range g.ranks {
		for _, rank := range r.WaitsFor {
			awaited[rank] = true
		}
	}
	var heads, rest []int
	for rank, r := range g.ranks {
		switch {
		case r.State != "waiting" && r.State != "blocked":
		case awaited[rank]:
			rest = append(rest, rank)
		default:
			heads = append(heads, rank)
		}
	}
	return append(heads, rest...)
}

// search returns the ranks that the starts lead to and that wait for nobody or end the search, and for each rank, the one that led to it.
func (g *Group) search(starts []int, ends func(rank int) bool) (roots []int, before map[int]int) {
	before = map[int]int{}
	for _, start := range starts {
		if _, seen := before[start]; seen {
			continue
		}
		before[start] = Anyone
		for queue := []int{start}; len(queue) > 0; queue = queue[1:] {
			awaited := g.ranks[queue[0]].WaitsFor
			if len(awaited) == 0 || ends(queue[0]) {
				roots = append(roots, queue[0])
				continue
			}
			for _, rank := range awaited {
				if _, seen := before[rank]; !seen {
					before[rank], queue = queue[0], append(queue, rank)
				}
			}
		}
	}
	return roots, before
}

// circle needs every rank that start leads to to be waiting. The path ends with the rank that it meets twice.
func (g *Group) circle(start int) (path, circle []int) {
	at := map[int]int{}
	for rank := start; ; rank = g.ranks[rank].WaitsFor[0] {
		if first, seen := at[rank]; seen {
			return append(path, rank), path[first:]
		}
		at[rank], path = len(path), append(path, rank)
	}
}

// who says all that a person needs to find a rank's process.
func (g *Group) who(rank int) string {
	return fmt.Sprintf("%s on node %q", g.process(rank).NameWithPID(), g.ranks[rank].Node)
}

func (g *Group) explain(rank int) string {
	status, r := g.ranks[rank], g.reports[rank]
	who := g.who(rank)
	switch {
	case status.State == "unreachable":
		return fmt.Sprintf("%s cannot be asked: %s", who, g.survey.Silent[status.Node])
	case status.State == "gone":
		return who + " has left the group"
	case status.State == "frozen":
		return fmt.Sprintf("%s has not answered its daemon for %v: its process is stopped or frozen", who, r.Unanswered.Round(100*time.Millisecond))
	case status.State == "blocked":
		return fmt.Sprintf("%s is held up by the network: %s", who, g.blocked[rank])
	case r.Elsewhere != nil && r.Elsewhere.Epoch == 0:
		return fmt.Sprintf("%s is waiting for group %s to form", who, r.Elsewhere.title())
	case r.Elsewhere != nil && status.Role != "":
		return fmt.Sprintf("%s is waiting in group %q", who, r.Elsewhere.Group)
	case r.Elsewhere != nil:
		return fmt.Sprintf("%s is waiting in group %s, as its rank %d", who, r.Elsewhere.title(), r.Elsewhere.Rank)
	case r.Last == nil:
		return who + " has not begun any operation in the group"
	case g.inTransit(rank):
		return fmt.Sprintf("%s is busy, and waits for bytes to cross (last operation: %v)", who, r.Last)
	case r.Pending > 0:
		return fmt.Sprintf("%s is busy (last operation: %v)", who, r.Last)
	}
	return fmt.Sprintf("%s has nothing in flight (last operation: %v)", who, r.Last)
}

func (p *Place) title() string { return proto.GroupTitle(p.Group, p.Description) }

func (g *Group) tell(path []int) string {
	name := func(rank int) string { return g.process(rank).Name() }
	text := fmt.Sprintf("%s waits for %s", name(path[0]), name(path[1]))
	if len(path) > maxTold {
		return fmt.Sprintf("%s, which through %d more waits for %s", text, len(path)-3, name(path[len(path)-1]))
	}
	for _, rank := range path[2:] {
		text += ", which waits for " + name(rank)
	}
	return text
}

// list gives "ranks 0 and 2", or if the ranks have roles, such as "worker 0 and server 1".
func (g *Group) list(ranks []int) string {
	hasRoles := len(g.label.Roles) > 0
	var named []string
	for _, rank := range ranks[:min(len(ranks), maxTold)] {
		name := fmt.Sprint(rank)
		if hasRoles {
			name = g.process(rank).Name()
		}
		named = append(named, name)
	}
	if len(ranks) > maxTold {
		named = append(named, fmt.Sprint(len(ranks)-maxTold, " more"))
	}
	if hasRoles {
		return english.WordSeries(named, "and")
	}
	return english.PluralWord(len(ranks), "rank", "") + " " + english.WordSeries(named, "and")
}
