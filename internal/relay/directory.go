package relay

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/zeebo/xxh3"
)

// What an ask has shown of a member counts for this long, for every peer.
const (
	servedMemory = 10 * time.Minute
	absentMemory = 30 * time.Second
)

// Directory is what one node knows of the members that might relay for it. The zero value is ready for use.
type Directory struct {
	members map[string]*member
	news    uint64
}

type member struct {
	addresses []netip.AddrPort
	declines  bool
	hidden    bool
	lost      time.Time // since when it is not live; zero if it is
	served    time.Time // when it last reached some peer for this node
	absent    time.Time // when this node last failed to reach it
}

// Set adds a member, or changes its addresses.
func (d *Directory) Set(name string, addresses []netip.AddrPort) {
	if d.members == nil {
		d.members = map[string]*member{}
	}
	m := cmp.Or(d.members[name], &member{})
	if !d.Has(name) || !slices.Equal(m.addresses, addresses) {
		d.news++
	}
	m.addresses = slices.Clone(addresses)
	d.members[name] = m
}

// SetState says whether a member offers to relay, and whether it is live. Only one that is both is ranked.
func (d *Directory) SetState(now time.Time, name string, offered, live bool) {
	m := d.members[name]
	if m == nil {
		return
	}
	if offered && live && !m.available() {
		d.news++
		m.absent = time.Time{}
	}

	m.declines = !offered
	switch {
	case live:
		m.lost = time.Time{}
	case m.lost.IsZero():
		m.lost = now
	}
}

func (m *member) available() bool { return !m.declines && m.lost.IsZero() }

// News counts the times that a member has come, come back or moved. Each is a reason to search again.
func (d *Directory) News() uint64 { return d.news }

// Declines reports whether a node is known not to relay.
func (d *Directory) Declines(name string) bool { return d.Has(name) && d.members[name].declines }

// AwaitsReturn reports whether a member that offers to relay was lost so lately that it may be restarting.
func (d *Directory) AwaitsReturn(now time.Time) bool {
	for _, m := range d.members {
		if !m.declines && now.Sub(m.lost) < absentMemory {
			return true
		}
	}
	return false
}

// SetHidden says whether a member has found that others cannot dial it, so that its addresses promise nothing.
func (d *Directory) SetHidden(name string, hidden bool) {
	if d.Has(name) {
		d.members[name].hidden = hidden
	}
}

// Remove drops a node that is no longer a member.
func (d *Directory) Remove(name string) { delete(d.members, name) }

// Has reports whether a node is a member.
func (d *Directory) Has(name string) bool { return d.members[name] != nil }

// Learn takes the outcome of asking a member to reach any peer.
func (d *Directory) Learn(now time.Time, name string, outcome Outcome) {
	m := d.members[name]
	if m == nil {
		return
	}
	switch outcome {
	case Reached:
		m.served, m.absent = now, time.Time{}
	case Unavailable:
		m.absent = now
	case NotReached:
		m.absent = time.Time{}
	}
}

// End is one of the two nodes that need a relay.
type End struct {
	Name      string
	Addresses []netip.AddrPort
	// Anchors are members that it is known to be able to dial.
	Anchors []string
}

// Rank lists the members that might relay between two nodes, the likeliest first.
// Equals come in an order that differs from pair to pair, which spreads the load.
func (d *Directory) Rank(now time.Time, self, peer End) []string {
	type ranked struct {
		name  string
		score int
		lot   uint64
	}
	var all []ranked
	seed := xxh3.HashString(self.Name) ^ xxh3.HashString(peer.Name)
	for name, m := range d.members {
		if m.available() && name != self.Name && name != peer.Name {
			all = append(all, ranked{name, m.score(now, name, self, peer), xxh3.HashStringSeed(name, seed)})
		}
	}
	slices.SortFunc(all, func(a, b ranked) int { return cmp.Or(cmp.Compare(b.score, a.score), cmp.Compare(a.lot, b.lot)) })

	names := make([]string, len(all))
	for i, r := range all {
		names[i] = r.name
	}
	return names
}

// score counts the signs that both ends can reach the member. What has been seen counts for more than what addresses suggest.
func (m *member) score(now time.Time, name string, ends ...End) (score int) {
	if now.Sub(m.absent) < absentMemory {
		return -1
	}
	if now.Sub(m.served) < servedMemory {
		score += 3
	}
	for _, end := range ends {
		switch {
		case slices.Contains(end.Anchors, name):
			score += 3
		case !m.hidden && m.seemsOpenTo(end):
			score++
		}
	}
	return score
}

// seemsOpenTo reports whether the member has a public address, or one in the same network as the end's.
func (m *member) seemsOpenTo(end End) bool {
	for _, own := range m.addresses {
		ip := own.Addr()
		if ip.IsGlobalUnicast() && !ip.IsPrivate() {
			return true
		}
		network := likelyNetwork(ip)
		if slices.ContainsFunc(end.Addresses, func(a netip.AddrPort) bool { return network.Contains(a.Addr()) }) {
			return true
		}
	}
	return false
}

// likelyNetwork guesses, since members do not tell their netmasks. These are the usual sizes of a cloud's private network.
func likelyNetwork(ip netip.Addr) netip.Prefix {
	if ip.Is4() {
		return netip.PrefixFrom(ip, 16)
	}
	return netip.PrefixFrom(ip, 48)
}
