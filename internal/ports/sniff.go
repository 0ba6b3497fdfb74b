package ports

import (
	"cmp"
	"errors"
	"io"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// Protocol is what a TCP connection speaks. Both ports take both, so that a node needs only one of them open.
type Protocol byte

// A protocol is known by its first byte.
const (
	Link   Protocol = 22  // a TLS handshake
	Gossip Protocol = 244 // memberlist's label
)

// Sniff waits for the first byte of a TCP connection, and leaves it unread. A stranger's is neither protocol.
func Sniff(conn net.Conn) (Protocol, error) {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return 0, errors.ErrUnsupported
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, err
	}

	var first [1]byte
	var n int
	var peekErr error
	err = raw.Read(func(fd uintptr) (done bool) {
		n, _, peekErr = unix.Recvfrom(int(fd), first[:], unix.MSG_PEEK)
		return !errors.Is(peekErr, unix.EAGAIN)
	})
	err = cmp.Or(err, peekErr)
	if err == nil && n == 0 {
		err = io.EOF
	}
	return Protocol(first[0]), err
}
