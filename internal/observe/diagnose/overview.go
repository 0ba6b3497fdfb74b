package diagnose

// An overview of the cluster's groups is made in three steps:
//
//	Merge     puts together the short summaries that each node gives of its groups
//	Choose    picks those that are worth a closer look, whose nodes the caller then asks for reports
//	Overview  lists them all with what that look has found, those that are held up first

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"p2pd/internal/proto"
)

const (
	// StuckAfter is how long a group must have waited to be looked into unasked.
	StuckAfter = time.Second
	// These bound one closer look. A family has a share of its own, so that it cannot crowd other groups out.
	maxChosen, maxChosenRanks, maxChosenOfFamily = 64, 1 << 15, 16
	// maxNamed bounds the ranks and the nodes that an overview names for one group.
	maxNamed = 16
	// MaxGroupSize is the largest group that rendezvous allows.
	MaxGroupSize = 1 << 14
)

// Summary is what one node says of a group that has ranks on it, or once merged, what all have said.
type Summary struct {
	Name        string
	Description string   `json:",omitempty"`
	Family      string   `json:",omitempty"`
	Roles       []string `json:",omitempty"`
	// Epoch is 0 until the group has formed.
	Epoch uint64 `json:",omitempty"`
	Size  int
	Ranks []HeldRank
	// Waited is the longest wait of those ranks. It is 0 if none has an operation that it needs now.
	Waited time.Duration `json:",omitempty"`
}

// HeldRank is a rank that a process holds.
type HeldRank struct {
	Rank int
	PID  int    `json:",omitempty"`
	Node string `json:"-"` // Merge sets it.
}

// Identity tells groups apart. One that is still forming has only its name and size to go by.
type Identity struct {
	Name  string
	Epoch uint64
	Size  int
}

func (s *Summary) identity() Identity { return Identity{s.Name, s.Epoch, s.Size} }

// Formed reports whether every rank has joined.
func (s *Summary) Formed() bool { return s.Epoch != 0 }

// Start is where the waits of a merged group that has formed are followed from.
func (s *Summary) Start() Place { return Place{Epoch: s.Epoch, Rank: Anyone, Node: s.Ranks[0].Node} }

// Compare puts the longer wait first.
func (s *Summary) Compare(other *Summary) int {
	return cmp.Or(cmp.Compare(other.Waited, s.Waited), cmp.Compare(s.Name, other.Name), cmp.Compare(s.Epoch, other.Epoch))
}

// Merge takes each node's summaries, and returns one for each group, with the longest waits first.
func Merge(byNode map[string][]*Summary) []*Summary {
	groups := map[Identity]*Summary{}
	for _, node := range slices.Sorted(maps.Keys(byNode)) {
		for _, part := range byNode[node] {
			// Memory is allocated by a group's size, so an impossible one is ignored.
			if part == nil || len(part.Ranks) == 0 || part.Size < 1 || part.Size > MaxGroupSize {
				continue
			}
			whole := groups[part.identity()]
			if whole == nil {
				whole = &Summary{Name: part.Name, Epoch: part.Epoch, Size: part.Size}
				groups[part.identity()] = whole
			}
			whole.add(node, part)
		}
	}

	for _, group := range groups {
		slices.SortStableFunc(group.Ranks, func(a, b HeldRank) int { return cmp.Compare(a.Rank, b.Rank) })
	}
	return slices.SortedFunc(maps.Values(groups), (*Summary).Compare)
}

func (s *Summary) add(node string, part *Summary) {
	s.Description = cmp.Or(s.Description, part.Description)
	s.Family = cmp.Or(s.Family, part.Family)
	if s.Roles == nil {
		s.Roles = part.Roles
	}
	s.Waited = max(s.Waited, part.Waited)
	for _, rank := range part.Ranks {
		rank.Node = node
		s.Ranks = append(s.Ranks, rank)
	}
}

// Choose returns as many of the groups as one look can take, in order. It passes over those that have formed and have
// waited for less than the given time.
func Choose(groups []*Summary, waited time.Duration) (chosen []*Summary) {
	ranks := 0
	ofFamily := map[string]int{}
	for _, group := range groups {
		isFine := group.Formed() && group.Waited < waited
		isFamilyFull := group.Family != "" && ofFamily[group.Family] == maxChosenOfFamily
		fits := len(chosen) < maxChosen && ranks+group.Size <= maxChosenRanks
		if isFine || isFamilyFull || !fits {
			continue
		}
		chosen = append(chosen, group)
		ranks += group.Size
		ofFamily[group.Family]++
	}
	return chosen
}

// Lacking diagnoses a merged group that is still forming. That needs no further question.
func (s *Summary) Lacking() *Chain {
	var survey Survey
	for _, held := range s.Ranks {
		place := Place{Group: s.Name, Rank: held.Rank, Node: held.Node, Description: s.Description}
		survey.Reports = append(survey.Reports, Report{Place: place, Size: s.Size, PID: held.PID, Roles: s.Roles})
	}
	group := New(survey)
	diagnosis, _ := group.Trace(Anyone)
	return &Chain{Diagnosis: diagnosis, Holders: group.holders(diagnosis.Roots)}
}

// states has the most pressing first.
var states = []string{proto.GroupHeldUp, proto.GroupForming, proto.GroupWaiting, proto.GroupBusy, proto.GroupIdle}

func compareStates(a, b string) int { return slices.Index(states, a) - slices.Index(states, b) }

// Overview has an entry for each family, and for each group that is in none. It needs the longest waits first.
// chains has the groups that were looked into.
func Overview(groups []*Summary, chains map[*Summary]*Chain) []proto.ClusterGroup {
	entries := []proto.ClusterGroup{}
	families := map[string][]*Summary{}
	for _, group := range groups {
		if group.Family == "" {
			entries = append(entries, entryFor([]*Summary{group}, chains))
		} else {
			families[group.Family] = append(families[group.Family], group)
		}
	}
	for _, family := range families {
		entries = append(entries, entryFor(family, chains))
	}

	slices.SortStableFunc(entries, func(a, b proto.ClusterGroup) int {
		order := compareStates(a.State, b.State)
		// Short waits come and go, and would only shuffle the rows of a live view.
		if order == 0 && a.State != proto.GroupBusy {
			order = cmp.Compare(b.WaitingSeconds, a.WaitingSeconds)
		}
		return cmp.Or(order, cmp.Compare(a.Name, b.Name))
	})
	return entries
}

// entryFor gives several groups the state of the most pressing.
func entryFor(groups []*Summary, chains map[*Summary]*Chain) proto.ClusterGroup {
	first := groups[0]
	entry := proto.ClusterGroup{
		Name: cmp.Or(first.Family, first.Name), Description: first.Description, Groups: len(groups), Size: first.Size,
		State: proto.GroupIdle, HeldUpBy: []proto.Holder{},
	}
	addProcesses(&entry, groups)

	for _, group := range groups {
		state := stateOf(group, chains[group])
		if compareStates(state, entry.State) < 0 {
			entry.State = state
			entry.WaitingSeconds = group.Waited.Seconds()
		}
	}
	for _, group := range groups {
		chain := chains[group]
		if chain != nil && stateOf(group, chain) == entry.State {
			entry.Cause = cmp.Or(entry.Cause, chain.Cause)
			entry.HeldUpBy = withHolders(entry.HeldUpBy, chain.Holders)
		}
	}
	return entry
}

func stateOf(group *Summary, chain *Chain) string {
	switch {
	case !group.Formed():
		return proto.GroupForming
	case group.Waited == 0:
		return proto.GroupIdle
	case group.Waited < StuckAfter:
		return proto.GroupBusy
	case chain == nil || chain.Unclear:
		return proto.GroupWaiting
	case len(chain.Holders) > 0:
		return proto.GroupHeldUp
	}
	return proto.GroupBusy
}

// processKey is equal for the ranks that one process has in the groups of a family, if it has one role in them all.
func processKey(p proto.RankProcess) proto.RankProcess {
	if p.Role != "" {
		p.Rank = 0
	}
	return p
}

func withHolders(holders, more []proto.Holder) []proto.Holder {
	for _, holder := range more {
		isSame := func(other proto.Holder) bool { return processKey(other.RankProcess) == processKey(holder.RankProcess) }
		if len(holders) < maxNamed && !slices.ContainsFunc(holders, isSame) {
			holders = append(holders, holder)
		}
	}
	return holders
}

func addProcesses(entry *proto.ClusterGroup, groups []*Summary) {
	var processes []proto.RankProcess
	seen, nodes := map[proto.RankProcess]bool{}, map[string]bool{}
	for _, group := range groups {
		for _, held := range group.Ranks {
			p := proto.RankProcess{Rank: held.Rank, Role: proto.Label{Roles: group.Roles}.Role(held.Rank), Node: held.Node, PID: held.PID}
			if !seen[processKey(p)] {
				processes = append(processes, p)
			}
			seen[processKey(p)] = true
			nodes[held.Node] = true
		}
	}

	if groups[0].Family != "" {
		entry.Size = len(processes)
		slices.SortStableFunc(processes, func(a, b proto.RankProcess) int { return cmp.Compare(a.Role, b.Role) })
	}
	entry.Ranks = slices.Clone(processes[:min(len(processes), maxNamed)])
	entry.Nodes = slices.Sorted(maps.Keys(nodes))[:min(len(nodes), maxNamed)]
	entry.NodeCount = len(nodes)
}
