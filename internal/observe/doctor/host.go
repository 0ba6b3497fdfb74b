package doctor

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"syscall"

	"p2pd/internal/abridge"
	"p2pd/internal/keyfile"
	"p2pd/internal/netif"
	"p2pd/internal/ports"
)

const (
	// exposed is any access by others, and writing by the group. A group may read: that is how a service often gets its key.
	exposed fs.FileMode = 0o027
	// minMTU is what the first packet of QUIC, and a packet of gossip, are sized for.
	minMTU = 1280
)

// checkKey also settles the keys with which to probe.
func (e *exam) checkKey(f *findings) {
	info, statErr := os.Stat(e.KeyFile)
	isPipe := statErr == nil && !info.Mode().IsRegular() && !info.IsDir() // or a device: neither can be read again
	if e.Running && (e.KeyFile == "" || isPipe) {
		f.ok("key", describeKeys(e.Keys)+" in use")
		return
	}
	keys, err := keyfile.Load(e.KeyFile)
	if !e.Running {
		e.Keys, e.keyless = keys, err != nil
		if e.keyless {
			e.Keys = [][]byte{keyfile.NewKey()}
		}
	}
	missing := errors.Is(err, fs.ErrNotExist)
	switch {
	case err != nil && e.Running:
		f.warn("key", err.Error(), "Restore the file before the daemon restarts. Until then it keeps its "+describeKeys(e.Keys)+".")
	case missing && e.DefaultKeyFile && len(e.Seeds) == 0:
		f.ok("key", "none yet: `p2pd serve` will make "+e.KeyFile)
	case missing:
		f.fail("key", e.KeyFile+" does not exist", "Copy the cluster's key file there, or name it with --key-file. For a new cluster, run `p2pd keygen FILE`.")
	case errors.Is(err, fs.ErrPermission):
		f.fail("key", "this user may not read "+e.KeyFile, "Run this as the user that runs the daemon, or give that user the file.")
	case err != nil:
		f.fail("key", err.Error(), "Copy the file again from a node that works.")
	case !slices.EqualFunc(keys, e.Keys, bytes.Equal):
		f.warn("key", e.KeyFile+" has changed, and the daemon still uses "+describeKeys(e.Keys), "Run the doctor again in two seconds, when the daemon has read the file.")
	case statErr == nil && info.Mode()&exposed != 0:
		f.warn("key", fmt.Sprintf("%s: %s, with mode %04o, which gives other users access", e.KeyFile, describeKeys(keys), info.Mode().Perm()), "Run `chmod 600 "+e.KeyFile+"`.")
	default:
		f.ok("key", fmt.Sprintf("%s: %s, private", e.KeyFile, describeKeys(keys)))
	}
}

// describeKeys includes the fingerprints, by which an operator follows a change of key from node to node.
func describeKeys(keys [][]byte) string {
	return fmt.Sprintf("%s (%s)", count(len(keys), "key"), keyfile.Fingerprints(keys))
}

func (e *exam) checkPorts(f *findings) {
	list := fmt.Sprintf("link %d, gossip %d, HTTP %d", e.LinkPort, e.GossipPort, e.HTTPPort)
	if e.Running {
		f.ok("ports", "listening: "+list)
		return
	}
	before := len(*f)
	for _, p := range []struct {
		flag string
		port uint16
		udp  bool
	}{{"--link-port", e.LinkPort, true}, {"--gossip-port", e.GossipPort, true}, {"--http-port", e.HTTPPort, false}} {
		switch err := tryListening(e.Bind, p.port, p.udp); {
		case err == nil:
		case errors.Is(err, syscall.EADDRNOTAVAIL):
			f.fail("ports", fmt.Sprintf("%v is not an address of this host", e.Bind), "Correct --bind, or leave it out.")
			return
		case errors.Is(err, syscall.EADDRINUSE):
			f.fail("ports", fmt.Sprintf("port %d is in use, and not by a daemon that this user can find", p.port),
				fmt.Sprintf("See who has it with `ss -tulpn sport = :%d`. If that is p2pd, give its --socket. Otherwise set another %s.", p.port, p.flag))
		default:
			f.fail("ports", err.Error(), "Set another "+p.flag+". Those below 1024 need privilege.")
		}
	}
	if len(*f) == before {
		f.ok("ports", "free: "+list)
	}
}

func tryListening(bind netip.Addr, port uint16, withUDP bool) error {
	if withUDP {
		tcp, udp, err := ports.Listen(bind, port)
		if err != nil {
			return err
		}
		return errors.Join(tcp.Close(), udp.Close())
	}
	tcp, err := net.ListenTCP("tcp", &net.TCPAddr{IP: bind.AsSlice(), Port: int(port)})
	if err != nil {
		return err
	}
	return tcp.Close()
}

// checkInterfaces reports whether there is any to probe from.
func (e *exam) checkInterfaces(f *findings) bool {
	var err error
	e.addresses, err = netif.List()
	err = errors.Join(err, netif.Filter(e.Interfaces).Validate())
	if err != nil {
		f.fail("interfaces", err.Error(), "Correct --interface, and let the process use netlink sockets.")
		return false
	}
	var names []string
	for _, a := range netif.Filter(e.Interfaces).Select(e.addresses) {
		names = append(names, a.Interface)
	}
	if len(names) == 0 {
		f.fail("interfaces", fmt.Sprintf("no interface that is up and has an address matches %q", e.Interfaces), "Correct --interface: `ip -brief address` lists them.")
		return e.Running
	}
	var described []string
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		mtu := interfaceMTU(name)
		described = append(described, name+" MTU "+strconv.Itoa(mtu))
		if mtu < minMTU {
			f.warn("mtu", fmt.Sprintf("%s has MTU %d, and QUIC and gossip are sized for %d", name, mtu, minMTU),
				fmt.Sprintf("Run `ip link set %s mtu %d` if its network allows, or leave it out with --interface '^%[1]s'.", name, minMTU))
		}
	}
	f.ok("interfaces", abridge.List(described, maxNamesShown))
	return true
}

func interfaceMTU(name string) int {
	if nic, err := net.InterfaceByName(name); err == nil {
		return nic.MTU
	}
	return 0
}
