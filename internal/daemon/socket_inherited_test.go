package daemon_test

import (
	"net"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
)

// heldSocket listens as a socket unit does: it accepts nobody, and takes no lock.
func heldSocket(t *testing.T, backlog int) *os.File {
	path := SocketPath(t)
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	Must(t, err)
	Must(t, unix.Bind(fd, &unix.SockaddrUnix{Name: path}))
	Must(t, unix.Listen(fd, backlog))
	held := os.NewFile(uintptr(fd), path)
	t.Cleanup(func() { held.Close() })
	return held
}

func TestAnInheritedSocketOutlivesItsDaemonAndIsNeverTaken(t *testing.T) {
	held := heldSocket(t, unix.SOMAXCONN)
	refusesAnother := func() {
		_, err := daemon.Start(daemon.Config{Name: "second", Socket: held.Name()})
		Fails(t, err, nil, "another daemon is serving it")
	}
	for range 2 {
		refusesAnother()
		listener, err := net.FileListener(held)
		Must(t, err)
		cluster := Start(t, 0, daemon.Config{})
		d := cluster.Add(func(c *daemon.Config) { c.Socket, c.Inherited = held.Name(), listener.(*net.UnixListener) })
		refusesAnother()
		cluster.Connect(0).Close()
		d.Close()
	}
}

func TestALiveSocketWithAFullBacklogIsNotTakenForStale(t *testing.T) {
	held := heldSocket(t, 0)
	waiting, err := net.Dial("unix", held.Name())
	Must(t, err)
	defer waiting.Close()
	_, err = daemon.Start(daemon.Config{Name: "second", Socket: held.Name()})
	Fails(t, err, nil, "another daemon is serving it")
}
