package relay

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"
)

var epoch = time.Unix(1e9, 0)

func at(ips ...string) (addresses []netip.AddrPort) {
	for _, ip := range ips {
		addresses = append(addresses, netip.AddrPortFrom(netip.MustParseAddr(ip), 7460))
	}
	return addresses
}

// twoNetworks has a thousand members, half of them in the network of each end.
func twoNetworks() (d *Directory, a, b End) {
	d = &Directory{}
	for i := range 1000 {
		d.Set(fmt.Sprint("n", i), at(fmt.Sprintf("10.%d.%d.%d", i%2, i/250, i%250)))
	}
	return d, End{Name: "n0", Addresses: at("10.0.0.0")}, End{Name: "n1", Addresses: at("10.1.0.1")}
}

func TestTheFewMembersThatCanRelayRankFirst(t *testing.T) {
	d, a, b := twoNetworks()
	d.Set("gateway", at("10.0.9.1", "10.1.9.1"))
	d.Set("public", at("198.18.0.1"))
	d.Set("unwilling", at("198.18.0.2"))
	d.SetState(epoch, "unwilling", false, true)
	for i := range 50 {
		name := fmt.Sprint("hidden", i)
		d.Set(name, at("198.18.0.3"))
		d.SetHidden(name, true)
	}
	a.Anchors = []string{"n7", "unwilling"}
	d.Learn(epoch, "n9", Reached)

	ranked := d.Rank(epoch, a, b)
	if first := slices.Sorted(slices.Values(ranked[:4])); !slices.Equal(first, []string{"gateway", "n7", "n9", "public"}) {
		t.Errorf("the first are %v", first)
	}
	for _, name := range []string{"unwilling", a.Name, b.Name} {
		if slices.Contains(ranked, name) {
			t.Errorf("%s is ranked", name)
		}
	}
}

func TestAMemberThatIsOutOfReachRanksLastForAWhile(t *testing.T) {
	d, a, b := twoNetworks()
	first := d.Rank(epoch, a, b)[0]
	d.Learn(epoch, first, Unavailable)
	if ranked := d.Rank(epoch, a, b); ranked[len(ranked)-1] != first {
		t.Error("it is not last")
	}
	if d.Rank(epoch.Add(absentMemory), a, b)[0] != first {
		t.Error("it has not got its place back")
	}
}

func TestALostMemberIsAwaitedForAWhileAndItsReturnIsNews(t *testing.T) {
	d, a, b := twoNetworks()
	d.SetState(epoch, "n5", true, false)
	later := epoch.Add(absentMemory)
	d.SetState(later, "n5", true, false)
	if slices.Contains(d.Rank(epoch, a, b), "n5") || d.Declines("n5") || !d.AwaitsReturn(epoch) || d.AwaitsReturn(later) {
		t.Error("it is ranked, taken to decline, or not awaited for just that long")
	}

	news := d.News()
	d.SetState(later, "n5", true, true)
	d.SetState(later, "n6", true, true)
	if d.News() != news+1 {
		t.Errorf("there are %d pieces of news", d.News()-news)
	}
}

func TestPairsSpreadOverEqualMembers(t *testing.T) {
	d, a, b := twoNetworks()
	firsts := map[string]bool{}
	for i := range 20 {
		b.Name = fmt.Sprint("n", 2*i+1)
		firsts[d.Rank(epoch, a, b)[0]] = true
	}
	if len(firsts) < 15 {
		t.Fatalf("20 pairs chose only %d members", len(firsts))
	}
}
