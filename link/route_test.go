package link

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"p2pd/internal/netif"
)

// routesFor takes interfaces as "name=prefix", the first of which has the default route.
func routesFor(interfaces, remotes string, filter ...string) []route {
	s := survey{filter: filter, listening: netip.AddrPortFrom(netip.Addr{}, 7460), transports: []Transport{TCP}}
	for field := range strings.FieldsSeq(interfaces) {
		name, prefix, _ := strings.Cut(field, "=")
		s.addresses = append(s.addresses, netif.Address{Interface: name, Prefix: netip.MustParsePrefix(prefix)})
	}
	s.source = func(remote netip.AddrPort) (netip.Addr, bool) {
		i := slices.IndexFunc(s.addresses, func(a netif.Address) bool { return a.Prefix.Contains(remote.Addr()) })
		source := s.addresses[max(i, 0)].Prefix.Addr()
		return source, source.Is4() == remote.Addr().Is4()
	}
	var addresses []netip.AddrPort
	for field := range strings.FieldsSeq(remotes) {
		addresses = append(addresses, netip.AddrPortFrom(netip.MustParseAddr(field), 7460))
	}
	return s.routes(addresses)
}

func (r route) String() string {
	return fmt.Sprint(r.nic, map[bool]string{false: ">", true: ">>"}[r.forced], r.remote.Addr())
}

func TestRoutesWorthTrying(t *testing.T) {
	for _, c := range []struct{ name, interfaces, remotes, filter, want string }{
		{"rails", "a=10.1.0.1/24 b=10.2.0.1/24", "10.1.0.2 10.2.0.2", "*", "[a>10.1.0.2 b>10.2.0.2]"},
		{"a bridge on both", "a=10.1.0.1/24 docker0=172.17.0.1/16", "172.17.0.1 10.1.0.2", "*", "[a>10.1.0.2]"},
		{"one subnet", "a=10.1.0.1/24 b=10.1.0.3/24", "10.1.0.2", "*", "[a>10.1.0.2 b>>10.1.0.2]"},
		{"routed", "a=10.1.0.1/24 b=10.2.0.1/24", "10.9.0.2", "*", "[a>10.9.0.2 b>>10.9.0.2]"},
		{"private first", "a=10.1.0.1/24", "203.0.113.2 10.9.0.2", "*", "[a>10.9.0.2 a>203.0.113.2]"},
		{"one family", "a=10.1.0.1/24", "2001:db8::2 10.1.0.2", "*", "[a>10.1.0.2]"},
		{"excluded", "a=10.1.0.1/24 b=10.2.0.1/24", "10.1.0.2 10.2.0.2", "^a", "[b>10.2.0.2]"},
		{"included", "a=10.1.0.1/24 b=10.2.0.1/24", "10.9.0.2", "b*", "[b>>10.9.0.2]"},
	} {
		if got := fmt.Sprint(routesFor(c.interfaces, c.remotes, c.filter)); got != c.want {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}

func sharesOf(ps *paths, links int) string {
	ps.allot(links)
	var shares []string
	for _, p := range ps.all {
		if p.share > 0 {
			shares = append(shares, fmt.Sprint(p.route, "*", p.share))
		}
	}
	return strings.Join(shares, " ")
}

func working(routes []route) *paths {
	ps := &paths{}
	ps.update(routes)
	for _, p := range ps.all {
		p.worked(connInfo{})
	}
	return ps
}

func TestTwoLinksInOneSubnetUseAllFourInterfaces(t *testing.T) {
	ps := working(routesFor("a=10.1.0.1/24 b=10.1.0.3/24", "10.1.0.2 10.1.0.4"))
	if got := sharesOf(ps, 2); got != "a>10.1.0.2*1 b>>10.1.0.4*1" {
		t.Fatal(got)
	}
}

func TestAPublicPathIsUsedOnlyWhileNoPrivateOneWorks(t *testing.T) {
	ps := working(routesFor("a=10.1.0.1/24", "203.0.113.2 10.9.0.2"))
	before := sharesOf(ps, 4)
	ps.all[0].failed(time.Now(), errors.New("down"))
	if after := sharesOf(ps, 4); before != "a>10.9.0.2*4" || after != "a>203.0.113.2*4" {
		t.Fatal(before, after)
	}
}

func TestALongPathWithoutBBRComesWithItsRemedy(t *testing.T) {
	ps := working(routesFor("a=10.1.0.1/24", "10.9.0.2"))
	p := ps.all[0]
	p.rtt, p.congestion = 60*time.Millisecond, "cubic"
	refused := ps.problem(p)
	if p.congestion = "bbr"; !strings.Contains(refused, "tcp_allowed_congestion_control") || ps.problem(p) != "" {
		t.Fatal(refused)
	}
}
