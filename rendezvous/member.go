package rendezvous

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/hashicorp/memberlist"

	"p2pd/internal/site"
	"p2pd/internal/wire"
)

const (
	maxNodeName = 128
	// emptyText is the fewest bytes that a text takes.
	emptyText = 4
)

// Member is a node as gossip knows it.
type Member struct {
	Name string
	// Incarnation is higher for each run of the node.
	Incarnation uint64
	// Addresses are best first.
	Addresses []Address
	// Site is the name that its operator gave its site, if any. Vicinity is what it has measured.
	Site     string
	Vicinity site.Vicinity
	// Anchors are the members through which it is reached, if it cannot be dialled.
	Anchors []string
	// NoRelay says that it does not relay.
	NoRelay bool

	// clock is what its clock showed when it last answered a ping, and clockRead is when that was by this node's.
	clock, clockRead time.Time
}

// Clock returns the least that the node's clock can show now, or the zero time if it has answered no ping yet.
func (m Member) Clock() time.Time {
	if m.clock.IsZero() {
		return time.Time{}
	}
	return m.clock.Add(time.Since(m.clockRead))
}

// hidden reports whether the node has found that others cannot dial it.
func (m Member) hidden() bool { return len(m.Anchors) > 0 }

func (m Member) listensAt(at netip.AddrPort) bool {
	return slices.ContainsFunc(m.Addresses, func(a Address) bool { return a.Link() == at || a.Gossip() == at })
}

// Address is one place where a node listens.
type Address struct {
	IP                   netip.Addr
	LinkPort, GossipPort uint16
}

// Link returns where the node accepts links.
func (a Address) Link() netip.AddrPort { return netip.AddrPortFrom(a.IP, a.LinkPort) }

// Gossip returns where the node gossips.
func (a Address) Gossip() netip.AddrPort { return netip.AddrPortFrom(a.IP, a.GossipPort) }

// ValidateName returns an error if no node can have that name.
func ValidateName(name string) error {
	// memberlist reads a slash in a join address as the end of a name.
	odd := func(r rune) bool { return r == '/' || !unicode.IsPrint(r) }
	if name == "" || len(name) > maxNodeName || !utf8.ValidString(name) || strings.ContainsFunc(name, odd) {
		return fmt.Errorf("node name %.256q must be 1 to %d bytes of printable text without a slash", name, maxNodeName)
	}
	return nil
}

// meta encodes as much as fits, since memberlist panics on more. A node's first address and anchor always do.
func (m Member) meta() []byte {
	for {
		meta := m.encode()
		switch {
		case len(meta) <= memberlist.MetaMaxSize:
			return meta
		case len(m.Addresses) > len(m.Anchors):
			m.Addresses = m.Addresses[:len(m.Addresses)-1]
		default:
			m.Anchors = m.Anchors[:len(m.Anchors)-1]
		}
	}
}

func (m Member) encode() []byte {
	w := wire.Writer(nil).U64(m.Incarnation)
	w = w.Text(m.Site).U64(m.Vicinity.Label).I64(int64(m.Vicinity.Distance))
	w = w.Bool(m.NoRelay).Int(len(m.Anchors))
	for _, holder := range m.Anchors {
		w = w.Text(holder)
	}

	var links []netip.AddrPort
	for _, a := range m.Addresses {
		links = append(links, a.Link())
	}
	w = w.Addresses(links)
	for _, a := range m.Addresses {
		w = w.Int(int(a.GossipPort))
	}
	return w
}

func parseMember(name string, meta []byte) (Member, error) {
	r := wire.NewReader(meta)
	m := Member{Name: name, Incarnation: r.U64()}
	m.Site = r.Text()
	m.Vicinity = site.Vicinity{Label: r.U64(), Distance: time.Duration(r.I64())}
	m.NoRelay = r.Bool()
	for range r.Count(emptyText) {
		m.Anchors = append(m.Anchors, r.Text())
	}
	for _, link := range r.Addresses() {
		m.Addresses = append(m.Addresses, Address{IP: link.Addr(), LinkPort: link.Port(), GossipPort: uint16(r.Int())})
	}
	if err := cmp.Or(ValidateName(name), site.ValidateName(m.Site)); err != nil {
		return m, err
	}
	return m, r.Err()
}
