package link

import (
	"crypto/tls"
	"io"
	"net/netip"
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
