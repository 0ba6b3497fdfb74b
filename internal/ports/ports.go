// Package ports opens the listening sockets of links and gossip.
package ports

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"syscall"

	"p2pd/internal/netif"
)

// freePortTries covers a port that the kernel found free for TCP being taken for UDP.
const freePortTries = 16

// Listen opens TCP and UDP on one port. Port 0 picks a free one, and an invalid address means all addresses.
func Listen(addr netip.Addr, port uint16) (*net.TCPListener, *net.UDPConn, error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false) // it lacks socket options that links need
	host := ""
	if addr.IsValid() {
		host = addr.String()
	}
	for try := 1; ; try++ {
		listener, err := config.Listen(context.Background(), "tcp", net.JoinHostPort(host, strconv.Itoa(int(port))))
		if err != nil {
			return nil, nil, err
		}
		tcp, _ := listener.(*net.TCPListener)
		udp, err := net.ListenUDP("udp", &net.UDPAddr{IP: addr.AsSlice(), Port: int(netif.AddrOf(tcp.Addr()).Port())})
		if err == nil {
			return tcp, udp, nil
		}
		tcp.Close()
		if port != 0 || try == freePortTries || !errors.Is(err, syscall.EADDRINUSE) {
			return nil, nil, err
		}
	}
}
