package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"p2pd/internal/probe"
	"p2pd/internal/stripe"
	"p2pd/link"
)

const (
	// quicBuffer is what quic-go asks for in each direction.
	quicBuffer = 7 << 20
	// bufferOverhead is the kernel's bookkeeping: it counts on about half of a socket's buffer being payload.
	bufferOverhead = 2
	// Speeds in bits a second: that of an interface that states none, and the most that is expected between sites.
	assumedSpeed, maxFarSpeed = 1e9, 10e9
	// maxBuffer is TCP's largest window.
	maxBuffer = 1 << 30
)

// kernel is what this process is allowed.
type kernel struct {
	tcpReceive, tcpSend int // the largest buffers, or 0 if they cannot be read
	udp                 int // the smaller of the two that QUIC gets
	near                string
	bbr                 error
	speed               func(nic string) float64
}

// readKernel tries things on sockets of its own, since the answer depends on privileges as well as on settings.
func readKernel() kernel {
	k := kernel{
		tcpReceive: lastNumber("/proc/sys/net/ipv4/tcp_rmem"), tcpSend: lastNumber("/proc/sys/net/ipv4/tcp_wmem"),
		udp:  min(udpBuffer(unix.SO_RCVBUF, unix.SO_RCVBUFFORCE), udpBuffer(unix.SO_SNDBUF, unix.SO_SNDBUFFORCE)),
		near: "reno", bbr: tryCongestion("bbr"),
		speed: func(nic string) float64 { return 1e6 * float64(lastNumber("/sys/class/net/"+nic+"/speed")) },
	}
	if tryCongestion("cubic") == nil {
		k.near = "cubic"
	}
	return k
}

func lastNumber(path string) (n int) {
	text, _ := os.ReadFile(path) // a sandbox may hide it
	for field := range strings.FieldsSeq(string(text)) {
		n, _ = strconv.Atoi(field)
	}
	return max(n, 0)
}

func tryCongestion(name string) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, name)
}

// udpBuffer asks as quic-go does. The kernel reports twice what it granted.
func udpBuffer(option, forced int) int {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, quicBuffer) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, option, quicBuffer) // it clamps, and does not fail
	}
	size, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, option)
	return size
}

func (e *exam) checkKernel(f *findings, k kernel, paths []probe.Path) {
	if e.dials(link.TCP) {
		e.checkTCPBuffers(f, k, paths)
	}
	switch text := fmt.Sprintf("UDP gets %s of the %s that QUIC asks for", size(min(k.udp, quicBuffer)), size(quicBuffer)); {
	case k.udp >= quicBuffer:
		f.ok("buffers", text)
	case e.dials(link.QUIC):
		f.warn("buffers", text, "Run `sysctl -w net.core.rmem_max=7500000 net.core.wmem_max=7500000` on the host, and restart the daemon.")
	default:
		f.ok("buffers", fmt.Sprintf("UDP gets %s, which only QUIC would find too little", size(k.udp)))
	}
	if e.dials(link.TCP) {
		checkCongestion(f, k, paths)
	}
}

// checkTCPBuffers asks whether the links with which a bundle opens can keep a round trip's bytes in flight.
func (e *exam) checkTCPBuffers(f *findings, k kernel, paths []probe.Path) {
	have, links := min(k.tcpReceive, k.tcpSend), cmp.Or(e.Links, stripe.InitialLinks)
	if have == 0 {
		f.warn("buffers", "TCP's limits cannot be read", "Let the process read /proc/sys/net/ipv4, or compare tcp_rmem and tcp_wmem with docs/operating.md.")
		return
	}
	speed := func(p probe.Path) float64 {
		stated := cmp.Or(k.speed(p.Interface), assumedSpeed)
		if p.RTT >= stripe.FarRTT {
			return min(stated, maxFarSpeed)
		}
		return stated
	}
	need := func(p probe.Path) int { return min(int(bufferOverhead*speed(p)/8*p.RTT.Seconds())/links, maxBuffer) }
	if len(paths) == 0 {
		f.ok("buffers", fmt.Sprintf("TCP may use %s a link; no path was measured", size(have)))
		return
	}
	p := slices.MaxFunc(paths, func(a, b probe.Path) int { return need(a) - need(b) })
	if need(p) <= have {
		f.ok("buffers", fmt.Sprintf("TCP may use %s a link, enough for %s", size(have), milliseconds(p.RTT)))
		return
	}
	enough := 1 << bits.Len(uint(need(p)-1))
	f.warn("buffers", fmt.Sprintf("TCP may use %s a link, and %s over %s needs %s at the %s to %v",
		size(have), humanize.SI(speed(p), "bit/s"), count(links, "link"), size(need(p)), milliseconds(p.RTT), p.Remote.Addr()),
		fmt.Sprintf("On both nodes, run `sysctl -w net.ipv4.tcp_rmem='4096 131072 %d'` and `sysctl -w net.ipv4.tcp_wmem='4096 16384 %d'`.",
			max(enough, k.tcpReceive), max(enough, k.tcpSend)))
}

func checkCongestion(f *findings, k kernel, paths []probe.Path) {
	far := slices.IndexFunc(paths, func(p probe.Path) bool { return p.RTT >= stripe.FarRTT })
	if k.bbr == nil {
		f.ok("congestion", k.near+" nearby, bbr on long paths")
		return
	}
	if far < 0 {
		f.ok("congestion", k.near+"; bbr is refused, but no long path was seen")
		return
	}
	cause, remedy := "this user may not choose bbr", "Add bbr to the sysctl net.ipv4.tcp_allowed_congestion_control, on the host."
	if errors.Is(k.bbr, unix.ENOENT) {
		cause, remedy = "the kernel has no bbr loaded", "Run `modprobe tcp_bbr`. "+remedy
	}
	f.warn("congestion", fmt.Sprintf("%v is %s away and %s, so any loss will slow %s", paths[far].Remote.Addr(), milliseconds(paths[far].RTT), cause, k.near), remedy)
}

func size(bytes int) string { return humanize.IBytes(uint64(bytes)) }
