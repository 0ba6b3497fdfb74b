package link

import (
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

const (
	ipv4Header, ipv6Header, tcpHeader = 20, 40, 20
	// Timestamps take their room in every segment. The flag is TCPI_OPT_TIMESTAMPS of linux/tcp.h.
	timestampsSize, timestampsFlag = 12, 1
)

func headerSize(remote netip.AddrPort) int {
	if remote.Addr().Is4() {
		return ipv4Header + tcpHeader
	}
	return ipv6Header + tcpHeader
}

// measureTCP returns the least round trip, and the packet size that both ends and the routers between have settled on.
func measureTCP(socket net.Conn, remote netip.AddrPort) (rtt time.Duration, mtu int) {
	tcp, _ := socket.(*net.TCPConn)
	control(tcp, func(fd uintptr) {
		if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			rtt, mtu = time.Duration(min(info.Min_rtt, info.Rtt))*time.Microsecond, int(info.Snd_mss)+headerSize(remote)
			if info.Options&timestampsFlag != 0 {
				mtu += timestampsSize
			}
		}
	})
	return rtt, mtu
}
