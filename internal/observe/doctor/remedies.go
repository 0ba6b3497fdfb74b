package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"p2pd/internal/descriptors"
	"p2pd/internal/probe"
)

// attempt is a probe that did not work, with what is needed to explain it.
type attempt struct {
	probe.Result
	service  string // "link" or "gossip"
	protocol string // "TCP" or "UDP"
	at       netip.AddrPort
	path     probe.Path // for the link port
	alive    bool       // the daemon there has answered in some other way
}

// explain says what happened, and what to change.
func (e *exam) explain(a attempt) (text, remedy string) {
	where := fmt.Sprintf("%s to %v", a.protocol, a.at)
	if a.path.Interface != "" {
		where = fmt.Sprintf("%s from %s to %v", a.protocol, a.path.Interface, a.at)
	}
	allow := fmt.Sprintf("%s port %d in that node's firewall and in any security group between", a.protocol, a.at.Port())
	switch a.Outcome {
	case probe.NoRoute:
		if errors.Is(a.Err, syscall.EHOSTUNREACH) { // also what firewalld's rejections look like
			return where + " finds no route to the host", "Check that the host is up at that address, and allow " + allow + "."
		}
		return where + " has no route", fmt.Sprintf("Add a route (see `ip route get %v`), or use an address that this host can reach.", a.at.Addr())
	case probe.Prohibited:
		return where + " is prohibited", fmt.Sprintf("Allow outgoing %s to port %d in this host's firewall, and allow %s.", a.protocol, a.at.Port(), allow)
	case probe.Filtered:
		if a.alive {
			return where + " gets no answer: it is filtered", "Allow " + allow + "."
		}
		return where + " gets no answer: it is filtered, or the host is down", "Check that the host is up, and allow " + allow + "."
	case probe.Refused:
		if a.alive {
			return where + " is refused, though the daemon runs", "Allow " + allow + ", and check its --bind and --advertise."
		}
		if a.at.Addr().IsLoopback() {
			return where + " is refused: nothing listens there",
				fmt.Sprintf("Start `p2pd serve` there, or the tunnel that should end there. If it runs, check its --%s-port.", a.service)
		}
		return where + " is refused: nothing listens there",
			fmt.Sprintf("Start `p2pd serve` there. If it runs, check its --%s-port and --bind, and that no firewall rejects the port.", a.service)
	case probe.Silent:
		return where + " connects, but nothing answers",
			fmt.Sprintf("Check that this is the daemon's %s port, and that the daemon is not stopped or overloaded: run `p2pd status` there.", a.service)
	case probe.HungUp:
		return fmt.Sprintf("%v hangs up on cluster name %q: it has another", a.at, e.Cluster),
			"Give both nodes the same --cluster. If they have it, that is neither the link port nor the gossip port of a p2pd."
	case probe.OtherNode:
		return fmt.Sprintf("%s reaches node %q instead", where, a.path.Node),
			"Give each node an address of its own: correct --advertise and any port forwarding, or leave that network out with --interface."
	case probe.WrongKey:
		if a.service == "link" { // TLS cannot tell the two apart
			return fmt.Sprintf("%v holds another key, or names another cluster", a.at), "Give both nodes the same key file and the same --cluster."
		}
		return fmt.Sprintf("%v holds another cluster key", a.at), "Copy one key file to both nodes. A running daemon reads it within a few seconds."
	case probe.OtherVersion:
		return fmt.Sprintf("%s fails: %v", where, a.Err), "Install the same p2pd release on both nodes."
	case probe.Exhausted:
		return fmt.Sprintf("%s is turned away: that daemon is %v", where, descriptors.ErrExhausted), "There, " + descriptors.Remedy + "."
	case probe.BlackHole:
		return fmt.Sprintf("%s loses full-size packets, while those of %d bytes pass: an MTU black hole", where, a.path.MTU),
			fmt.Sprintf("Raise the MTU of the switches or tunnel between, or let ICMP \"packet too big\" through, or run `ip link set %s mtu %d`.", a.path.Interface, a.path.MTU)
	}
	return where + " is answered by something other than p2pd's " + a.service + " port",
		fmt.Sprintf("Use the port that is --%s-port there, and check any port forwarding.", a.service)
}
