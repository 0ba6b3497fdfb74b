package relay

import (
	"cmp"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"p2pd/internal/fdio"
)

// minStep is the least that is offered to a socket at once, if so much has arrived.
const minStep = 64 << 10

// Forward passes bytes both ways between two legs, and adds their number to forwarded.
// When either leg ends it closes both, and returns.
//
// It takes from one socket only what the other has accepted. So a circuit that waits holds no buffer,
// and a slow receiver holds its sender back through TCP's own windows.
func Forward(a, b *net.TCPConn, forwarded *atomic.Int64) {
	pass := func(from, to *net.TCPConn) {
		defer from.Close()
		defer to.Close()
		_ = pump(from, to, forwarded) // the ends see their link close, and judge that for themselves
	}

	var back sync.WaitGroup
	back.Go(func() { pass(b, a) })
	pass(a, b)
	back.Wait()
}

// direction is one half of a circuit.
type direction struct {
	from      syscall.RawConn
	out       int // the socket to write, valid during drain
	step      int // how much to offer it next
	forwarded *atomic.Int64

	full bool // the last move stopped for lack of room, and not of bytes
	err  error
}

// pump runs one direction until it ends.
func pump(from, to *net.TCPConn, forwarded *atomic.Int64) error {
	source, err := from.SyscallConn()
	if err != nil {
		return err
	}
	sink, err := to.SyscallConn()
	if err != nil {
		return err
	}

	d := &direction{from: source, step: minStep, forwarded: forwarded}
	for err == nil {
		err = source.Read(readable)
		if err == nil {
			err = sink.Write(d.drain)
		}
		err = cmp.Or(err, d.err)
	}
	return err
}

// readable reports whether a read would return at once, with bytes or with the stream's end.
func readable(fd uintptr) bool {
	var one [1]byte
	_, _, err := unix.Recvfrom(int(fd), one[:], unix.MSG_PEEK)
	return !errors.Is(err, unix.EAGAIN)
}

// drain writes all that has arrived. It reports false if it must be called again when the socket has room.
func (d *direction) drain(out uintptr) (done bool) {
	d.out, d.full = int(out), false
	err := d.from.Control(d.move)
	d.err = cmp.Or(d.err, err)
	return d.err != nil || !d.full
}

// move repeats three steps until one would wait: look at the bytes, write them, and drop those that were written.
func (d *direction) move(in uintptr) {
	buffer := fdio.NewBuffer()
	defer buffer.Free()

	for d.err == nil && !d.full {
		seen, _, err := unix.Recvfrom(int(in), buffer[:d.step], unix.MSG_PEEK)
		if errors.Is(err, unix.EAGAIN) {
			return
		}
		if seen <= 0 {
			d.err = cmp.Or(err, io.EOF)
			return
		}

		written, err := unix.SendmsgN(d.out, buffer[:seen], nil, nil, unix.MSG_NOSIGNAL)
		if err != nil && !errors.Is(err, unix.EAGAIN) {
			d.err = err
			return
		}
		if written > 0 {
			_, _, d.err = unix.Recvfrom(int(in), buffer[:written], unix.MSG_TRUNC)
			d.forwarded.Add(int64(written))
		}

		// What is offered and not taken has been copied for nothing.
		d.full = written < seen
		d.step = min(max(minStep, 2*written), len(buffer))
	}
}
