package advice

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"p2pd/internal/site"
	"p2pd/link"
	"p2pd/rendezvous"
)

func member(name string, addresses ...string) rendezvous.Member {
	m := rendezvous.Member{Name: name}
	for _, text := range addresses {
		at := netip.MustParseAddrPort(text)
		m.Addresses = append(m.Addresses, rendezvous.Address{IP: at.Addr(), LinkPort: at.Port()})
	}
	return m
}

func TestTheAdviceNamesThePortThatTheNodeListensOn(t *testing.T) {
	outside := netip.MustParseAddr("192.0.2.1")
	for want, n := range map[string]Node{
		"port of 192.0.2.1 to port 7000 of node a, and start that with --advertise 192.0.2.1:PORT": {member("a", "10.0.0.1:7000"), outside},
		"--advertise [2001:db8::1]:PORT":                                         {member("a", "10.0.0.1:7000"), netip.MustParseAddr("2001:db8::1")},
		"forward TCP 192.0.2.1:40001, which node a advertises, to its port 7000": {Member: member("a", "192.0.2.1:40001", "10.0.0.1:7000")},
		"forward TCP 192.0.2.1:7000, which node a advertises":                    {member("a", "192.0.2.1:7000", "10.0.0.1:7000"), outside},
		"allow TCP port 7000 in the firewall of node a":                          {Member: member("a", "192.0.2.1:7000")},
	} {
		if o := Open(n); o.Port != 7000 || !strings.Contains(o.Text, want) {
			t.Errorf("no %q in %+v", want, o)
		}
	}
}

func TestOnePortHereIsAdvisedFirstForManyRelayedPeers(t *testing.T) {
	self := Node{Member: member("self", "10.0.0.1:7460")}
	peers := []Peer{{member("near", "192.0.2.1:7460"), link.Reach{Kind: link.Direct}}}
	if openings := Openings(self, peers); len(openings) > 0 {
		t.Fatal(openings)
	}
	for i := range 1000 {
		peers = append(peers, Peer{member(fmt.Sprint("n", i), "10.0.0.2:7460"), link.Reach{Kind: link.Relayed}})
	}
	openings := Openings(self, peers)
	if len(openings) != maxOpenings || openings[0].Node != "self" || !strings.Contains(openings[0].Text, "n3 and 996 more") {
		t.Fatal(openings)
	}
}

func TestAPortIsAdvisedInPlaceOfATunnel(t *testing.T) {
	reach := link.Reach{Kind: link.Direct, Tunnel: netip.MustParseAddrPort("127.0.0.1:7470")}
	openings := Openings(Node{}, []Peer{{member("far", "192.0.2.1:7460"), reach}})
	if len(openings) != 1 || openings[0].Node != "far" || !strings.Contains(openings[0].Text, "without the tunnel") {
		t.Fatal(openings)
	}
}

func TestAPathThatIsUntriedIsExpectedFromTheAnchors(t *testing.T) {
	open, hidden := rendezvous.Member{}, rendezvous.Member{Anchors: []string{"holder"}}
	for _, c := range []struct {
		self rendezvous.Member
		peer Peer
		want string
	}{
		{hidden, Peer{Member: open}, "direct"},
		{open, Peer{Member: hidden}, "reverse"},
		{hidden, Peer{Member: hidden}, "relayed"},
		{hidden, Peer{hidden, link.Reach{Kind: link.Direct}}, ""},
		{open, Peer{open, link.Reach{Outbound: &link.DialError{}}}, ""},
	} {
		if got := c.peer.Expected(Node{Member: c.self}); got != c.want {
			t.Errorf("%+v: %q", c, got)
		}
	}
}

func TestNamesOfSitesAreHeldAgainstTheRoundTrips(t *testing.T) {
	for names, want := range map[[3]string]string{
		{"", "", ""}:             "2 sites, 60ms or more apart, and none has a --site => For reductions to cross between the sites only once, set --site site-1 on a, b; --site site-2 on c.",
		{"east", "", "west"}:     "some have no --site => For reductions to cross between the sites only once, set --site east on a, b; --site west on c.",
		{"east", "east", "east"}: "a and c are both in --site east",
		{"east", "east", "west"}: "",
	} {
		finding, remedy := Sites([]rendezvous.Member{
			{Name: "a", Site: names[0], Vicinity: site.Vicinity{Label: 1}},
			{Name: "b", Site: names[1], Vicinity: site.Vicinity{Label: 1}},
			{Name: "c", Site: names[2], Vicinity: site.Vicinity{Label: 2, Distance: 60 * time.Millisecond}},
		})
		if !strings.Contains(finding+" => "+remedy, want) || want == "" && finding != "" {
			t.Errorf("%q: %s => %s", names, finding, remedy)
		}
	}
}
