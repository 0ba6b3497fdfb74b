package link

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net/netip"
	"os"
	"testing"

	"p2pd/internal/keyfile"
	"p2pd/internal/netif"
	"p2pd/internal/probe"
)

func TestAProbeReportsAPeerOfAnotherProtocol(t *testing.T) {
	future := &Endpoint{config: Config{Node: "a", Keys: [][]byte{keyfile.NewKey()}}}
	if err := future.SetKeys(future.config.Keys); err != nil {
		t.Fatal(err)
	}
	listener, err := tls.Listen("tcp", "127.0.0.1:0", future.serverTLS())
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() {
		if c, err := listener.Accept(); err == nil {
			defer c.Close()
			_, _ = c.Write(hello{minVersion: 7, maxVersion: 9, node: "b"}.encode())
			_, _ = io.Copy(io.Discard, c)
		}
	}()
	paths, err := Probe(t.Context(), future.config, []netip.AddrPort{netif.AddrOf(listener.Addr())})
	if err != nil || len(paths) != 1 || paths[0].TCP.Outcome != probe.OtherVersion {
		t.Fatalf("%+v, %v", paths, err)
	}
}

func TestOnlyALimitOnSizeIsABlackHole(t *testing.T) {
	outcomes := map[byte]probe.Outcome{'+': probe.Works, '-': probe.Silent, 'x': probe.Exhausted}
	for _, c := range []struct {
		name         string
		interfaceMTU int
		tries        string // one for each of commonMTUs
		want         probe.Outcome
		wantMTU      int
	}{
		{"a tunnel", 1500, "----+++", probe.BlackHole, 1400},
		{"a switch without jumbo frames", 9000, "-++++++", probe.BlackHole, 1500},
		{"a stall that has passed", 1500, "+-+++++", probe.Works, 1500},
		{"a frozen daemon", 1500, "-------", probe.Silent, 0},
		{"random loss", 1500, "--+-+-+", probe.Silent, 0},
		{"one loss, at a size that also passes", 1500, "-++++++", probe.Silent, 0},
		{"a daemon that is short of descriptors", 9000, "x++++++", probe.Silent, 0},
	} {
		var tries []probe.Path
		for i, size := range commonMTUs {
			tries = append(tries, probe.Path{TCP: probe.Result{Outcome: outcomes[c.tries[i]]}, MTU: cmp.Or(size, c.interfaceMTU)})
		}
		got := judgeSizes(tries, probe.Path{TCP: probe.Result{Outcome: probe.Silent}})
		if got.TCP.Outcome != c.want || got.MTU != c.wantMTU {
			t.Errorf("%s: outcome %d at %d bytes, want %d at %d", c.name, got.TCP.Outcome, got.MTU, c.want, c.wantMTU)
		}
	}
}

func TestAPathThatTimesOutConnectingIsNotCheckedForABlackHole(t *testing.T) {
	expired, cancel := context.WithCancelCause(t.Context())
	cancel(context.DeadlineExceeded) // as awake.WithTimeout does
	local := netip.MustParseAddr("127.0.0.1")
	_, err := dialTCP(expired, route{local: local, remote: netip.AddrPortFrom(local, 0)})
	if !errors.Is(err, os.ErrDeadlineExceeded) || !cannotConnect(err) {
		t.Fatalf("%T: %v", err, err)
	}
}
