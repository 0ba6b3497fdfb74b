package main

import (
	"crypto/rand"

	"golang.org/x/sys/unix"
)

// usageSocket gets a datagram from each process of the job that makes a group through python/src/_p2pd_run.py.
// It is an abstract socket, so nothing is left of it even if the keeper is killed along with the job.
type usageSocket struct {
	name string
	fd   int
}

func listenForUsage() (usageSocket, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return usageSocket{}, err
	}
	name := "@p2pd.run-" + rand.Text()
	return usageSocket{name, fd}, unix.Bind(fd, &unix.SockaddrUnix{Name: name})
}

func (s usageSocket) wasUsed() bool {
	_, err := unix.Read(s.fd, make([]byte, 1))
	return err == nil
}

// markUsed does what a process of the job would. If it fails, there is at worst one warning too many.
func markUsed(name string) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	_ = unix.Sendto(fd, []byte("used"), 0, &unix.SockaddrUnix{Name: name})
}
