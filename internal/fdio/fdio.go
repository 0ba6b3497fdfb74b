// Package fdio reads and writes stream sockets with two properties that net.Conn lacks.
//
// Memory is touched only inside a [Guard], and never while waiting, so its owner
// can take it back from a stalled socket at once.
//
// System calls, none of which can block, are made without telling Go's scheduler.
// Telling it wakes the monitor thread and invites it to hand the processor over,
// which costs more than a small message does.
package fdio

import (
	"errors"
	"io"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxStep is the most that one system call moves. It bounds the time inside a Guard, and leaves the bytes in cache for Leave.
const maxStep = len(Buffer{})

// ErrRevoked means that a Guard refused entry.
var ErrRevoked = errors.New("the memory was taken back")

// Guard brackets each touch of lent memory.
type Guard interface {
	// Enter reports whether the memory may be touched. If so, Leave must follow.
	Enter() bool
	// Leave is told which bytes were read or written.
	Leave(touched []byte)
}

// Conn allows one reader and one writer at a time. Deadlines and Close of the underlying socket apply.
type Conn struct {
	raw     syscall.RawConn
	in, out call
}

// call is one direction's system call, kept here so that making it allocates nothing.
type call struct {
	trap    uintptr
	flags   uintptr
	guard   Guard
	memory  []byte
	message unix.Msghdr
	vector  unix.Iovec
	file    *os.File // if set, the bytes are sent from here, at offset
	offset  int64
	n       int
	err     error

	attempt       func(fd uintptr) bool
	attemptPooled func(fd uintptr) bool
	pooled        *Buffer
	attemptOnce   func(fd uintptr)
}

// New wraps a TCP or Unix stream socket.
func New(socket syscall.Conn) (*Conn, error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	c := &Conn{raw: raw}
	c.in.trap, c.in.attempt = unix.SYS_RECVMSG, c.in.try
	c.in.attemptPooled = c.in.tryPooled
	c.in.attemptOnce = func(fd uintptr) { c.in.try(fd) }
	c.out.trap, c.out.attempt = unix.SYS_SENDMSG, c.out.try
	c.out.attemptOnce = func(fd uintptr) { c.out.try(fd) }
	return c, nil
}

func (c *call) prepare(guard Guard, p []byte, flags uintptr) {
	c.guard, c.memory, c.file, c.flags, c.n, c.err = guard, p, nil, flags, 0, nil
	c.vector.Base = unsafe.SliceData(p)
	c.vector.SetLen(min(len(p), maxStep))
	c.message = unix.Msghdr{Iov: &c.vector, Iovlen: 1}
}

// try reports false if the socket is not ready.
func (c *call) try(fd uintptr) bool {
	if c.guard != nil && !c.guard.Enter() {
		c.err = ErrRevoked
		return true
	}
	var n uintptr
	var errno syscall.Errno
	if c.file != nil {
		n, _, errno = unix.RawSyscall6(unix.SYS_SENDFILE, fd, c.file.Fd(), uintptr(unsafe.Pointer(&c.offset)), uintptr(c.vector.Len), 0, 0)
	} else {
		n, _, errno = unix.RawSyscall(c.trap, fd, uintptr(unsafe.Pointer(&c.message)), c.flags)
	}
	if errno == 0 {
		c.n = int(n)
	} else if errno != unix.EAGAIN {
		c.err = errno
	}
	if c.guard != nil {
		c.guard.Leave(c.memory[:c.n])
	}
	return errno != unix.EAGAIN
}

func (c *call) result(waitErr error) (int, error) {
	c.memory, c.vector.Base = nil, nil
	if waitErr != nil {
		return 0, waitErr
	}
	return c.n, c.err
}

func (c *Conn) read(attempt func(fd uintptr) bool) (int, error) {
	n, err := c.in.result(c.raw.Read(attempt))
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

// Read waits for at least one byte. p must not be empty.
func (c *Conn) Read(p []byte) (int, error) { return c.ReadGuarded(nil, p) }

// ReadGuarded is Read into lent memory.
func (c *Conn) ReadGuarded(guard Guard, p []byte) (int, error) {
	c.in.prepare(guard, p, 0)
	return c.read(c.in.attempt)
}

// ErrFilesLost means that the kernel has dropped passed descriptors.
var ErrFilesLost = errors.New("descriptors that it passed were lost: they were too many at once, or the daemon had no room for them")

// ReadFiles is Read that also appends passed descriptors to files. control is scratch space for them.
func (c *Conn) ReadFiles(p, control []byte, files *[]*os.File) (int, error) {
	c.in.prepareFiles(p, control)
	n, err := c.read(c.in.attempt)
	if err != nil {
		return n, err
	}
	return n, c.in.takeFiles(control, files)
}

// TryReadFiles is ReadFiles without waiting. It returns 0 if nothing has come, and also at the stream's end.
func (c *Conn) TryReadFiles(p, control []byte, files *[]*os.File) (int, error) {
	c.in.prepareFiles(p, control)
	n, err := c.in.result(c.raw.Control(c.in.attemptOnce))
	if n == 0 || err != nil {
		return 0, err
	}
	return n, c.in.takeFiles(control, files)
}

func (c *call) prepareFiles(p, control []byte) {
	c.prepare(nil, p, unix.MSG_CMSG_CLOEXEC)
	c.message.Control = &control[0]
	c.message.SetControllen(len(control))
}

func (c *call) takeFiles(control []byte, files *[]*os.File) error {
	messages, err := unix.ParseSocketControlMessage(control[:c.message.Controllen])
	for _, message := range messages {
		fds, _ := unix.ParseUnixRights(&message) // other kinds of control message carry nothing to close
		for _, fd := range fds {
			*files = append(*files, os.NewFile(uintptr(fd), "passed descriptor"))
		}
	}
	if c.message.Flags&unix.MSG_CTRUNC != 0 {
		return ErrFilesLost
	}
	return err
}

// Write writes all of p.
func (c *Conn) Write(p []byte) (int, error) { return c.write(nil, p, nil, 0, 0) }

// TryWrite writes what the socket will take without waiting.
func (c *Conn) TryWrite(p []byte) (int, error) {
	c.out.prepare(nil, p, unix.MSG_NOSIGNAL)
	return c.out.result(c.raw.Control(c.out.attemptOnce))
}

// Poke writes a zero byte if the socket will take it at once. Unlike other writes, it is safe for concurrent use.
func (c *Conn) Poke() {
	_ = c.raw.Control(func(fd uintptr) {
		var zero byte
		_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(&zero)), 1, unix.MSG_NOSIGNAL, 0, 0)
	})
}

// WritePart writes all of p, from lent memory unless guard is nil, and lets TCP hold a last partial packet for the next write.
// If file is not nil, p is mapped from it at offset, and the kernel takes its pages in place of a copy.
func (c *Conn) WritePart(guard Guard, p []byte, file *os.File, offset int64) (int, error) {
	return c.write(guard, p, file, offset, unix.MSG_MORE)
}

func (c *Conn) write(guard Guard, p []byte, file *os.File, offset int64, flags uintptr) (int, error) {
	written := 0
	for written < len(p) {
		c.out.prepare(guard, p[written:], flags|unix.MSG_NOSIGNAL)
		c.out.file, c.out.offset = file, offset+int64(written)
		n, err := c.out.result(c.raw.Write(c.out.attempt))
		written += n
		if err != nil {
			return written, err
		}
	}
	return written, nil
}

// SetOption sets an integer option of the socket. It can fail only on one that is closed, which the next write reports.
func (c *Conn) SetOption(level, option, value int) {
	_ = c.raw.Control(func(fd uintptr) {
		v := int32(value)
		_, _, _ = unix.RawSyscall6(unix.SYS_SETSOCKOPT, fd, uintptr(level), uintptr(option), uintptr(unsafe.Pointer(&v)), unsafe.Sizeof(v), 0)
	})
}
