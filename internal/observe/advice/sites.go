package advice

import (
	"fmt"
	"slices"
	"time"

	"p2pd/internal/site"
	"p2pd/rendezvous"
)

// Near gives each member that has measured the first member of its vicinity, by name. It is empty unless some are far apart.
func Near(members []rendezvous.Member) map[string]string {
	first := map[uint64]string{}
	near := map[string]string{}
	for _, m := range members {
		if !m.Vicinity.Measured() {
			continue
		}
		if first[m.Vicinity.Key()] == "" {
			first[m.Vicinity.Key()] = m.Name
		}
		near[m.Name] = first[m.Vicinity.Key()]
	}
	if len(first) < 2 {
		return nil
	}
	return near
}

// Sites says what the round trips show that the names do not, and how to name the sites. Both are empty if the two agree.
func Sites(members []rendezvous.Member) (finding, remedy string) {
	proposal := site.Propose(rendezvous.Locations(members))
	if proposal == nil {
		return "", ""
	}

	finding = fmt.Sprintf("the nodes are at %d sites, %v or more apart, ", len(proposal.Sites), proposal.RoundTrip.Round(time.Millisecond))
	a, b, found := namesakes(members)
	switch {
	case found:
		finding += fmt.Sprintf("but %s and %s are both in --site %s, though far from each other", a.Name, b.Name, a.Site)
	case slices.ContainsFunc(members, func(m rendezvous.Member) bool { return m.Site != "" }):
		finding += "and some have no --site"
	default:
		finding += "and none has a --site"
	}
	return finding, "For reductions to cross between the sites only once, set " + proposal.Settings("--site ") + "."
}

// namesakes finds two members that share a site's name and not a vicinity.
func namesakes(members []rendezvous.Member) (a, b rendezvous.Member, found bool) {
	first := map[string]rendezvous.Member{}
	for _, m := range members {
		if m.Site == "" || !m.Vicinity.Measured() {
			continue
		}
		other, seen := first[m.Site]
		if !seen {
			first[m.Site] = m
		} else if other.Vicinity.Key() != m.Vicinity.Key() {
			return other, m, true
		}
	}
	return a, b, false
}
