package daemon

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"p2pd/internal/hostport"
	"p2pd/internal/netif"
	"p2pd/rendezvous"
)

const resolveTimeout = 5 * time.Second

// advertised is one --advertise. A port of 0 means the one in use.
type advertised struct {
	host                 string
	linkPort, gossipPort uint16
}

func parseAdvertised(texts []string) ([]advertised, error) {
	var all []advertised
	for _, text := range texts {
		host, ports, err := hostport.Parse(text, 0, 0)
		if err != nil {
			return nil, fmt.Errorf("advertised address %w", err)
		}
		all = append(all, advertised{host, ports[0], ports[1]})
	}
	return all, nil
}

// addresses lists where other nodes may find this one: what the operator gave, then what the interfaces have.
func (d *Daemon) addresses(given []advertised, gossipPort uint16) ([]rendezvous.Address, error) {
	ctx, cancel := context.WithTimeout(context.Background(), resolveTimeout)
	defer cancel()
	var all []rendezvous.Address
	add := func(ip netip.Addr, a advertised) {
		address := rendezvous.Address{IP: ip.Unmap(), LinkPort: cmp.Or(a.linkPort, d.links.Port()), GossipPort: cmp.Or(a.gossipPort, gossipPort)}
		if !slices.Contains(all, address) {
			all = append(all, address)
		}
	}
	for _, a := range given {
		ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", a.host)
		if err != nil {
			return nil, fmt.Errorf("advertised address: %w", err)
		}
		for _, ip := range slices.SortedFunc(slices.Values(ips), netip.Addr.Compare) {
			add(ip, a)
		}
	}
	found, err := d.interfaceAddresses()
	for _, ip := range found {
		add(ip, advertised{})
	}
	if err == nil && len(all) == 0 {
		err = fmt.Errorf("no interface that is up and has an address matches %q", d.config.Interfaces)
	}
	return all, err
}

func (d *Daemon) interfaceAddresses() ([]netip.Addr, error) {
	if d.config.Bind.IsValid() {
		return []netip.Addr{d.config.Bind}, nil
	}
	addresses, err := netif.List()
	var ips []netip.Addr
	for _, a := range netif.Filter(d.config.Interfaces).Select(addresses) {
		ips = append(ips, a.Prefix.Addr())
	}
	return ips, err
}
