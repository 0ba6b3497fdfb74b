package shm

// A client can free its pages at any moment, with fallocate or MADV_REMOVE. The kernel would fill such a hole when the
// daemon next touched it, and charge the page to the daemon's cgroup for as long as the client kept the file. The only
// seals that prevent holes also forbid the writable mapping that the next daemon needs.
//
// So the daemon registers its mappings with a userfaultfd. A touch of a hole then allocates nothing, and raises SIGBUS,
// or EFAULT in a system call. Try turns the signal into an error.

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ErrHole completes a sentence about a client.
var ErrHole = errors.New("it has punched a hole in memory that it shares with the daemon")

// These are from linux/userfaultfd.h, and are the same on amd64 and arm64.
const (
	uffdUserModeOnly    = 1 // This needs no privilege, from Linux 5.11 on.
	uffdAPI             = 0xaa
	uffdFeatureSigbus   = 1 << 7
	uffdRegisterMissing = 1
	ioctlAPI            = 0xc018aa3f
	ioctlRegister       = 0xc020aa00
)

// trap returns the process's userfaultfd.
var trap = sync.OnceValues(func() (uintptr, error) {
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC|uffdUserModeOnly, 0, 0)
	if errno != 0 {
		return 0, os.NewSyscallError("userfaultfd", errno)
	}
	handshake := struct{ api, features, ioctls uint64 }{api: uffdAPI, features: uffdFeatureSigbus}
	_, _, errno = unix.Syscall(unix.SYS_IOCTL, fd, ioctlAPI, uintptr(unsafe.Pointer(&handshake)))
	if errno != 0 {
		unix.Close(int(fd))
		return 0, os.NewSyscallError("UFFDIO_API", errno)
	}
	return fd, nil
})

// TrapHoles returns why holes will not fault, if they will not. Call it at the start, while descriptors are plenty.
func TrapHoles() error {
	_, err := trap()
	return err
}

// watched is a set of *Mapping.
var watched sync.Map

func (m *Mapping) watch() error {
	fd, unavailable := trap()
	if unavailable == nil {
		page := os.Getpagesize()
		length := (len(m.Memory) + page - 1) / page * page
		request := struct{ start, length, mode, ioctls uint64 }{start: uint64(address(m.Memory)), length: uint64(length), mode: uffdRegisterMissing}
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, fd, ioctlRegister, uintptr(unsafe.Pointer(&request)))
		if errno != 0 {
			return fmt.Errorf("watching shared memory for holes: %w", errno)
		}
		m.trapped = true
	}
	watched.Store(m, nil)
	return nil
}

func (m *Mapping) unwatch() { watched.Delete(m) }

func address(memory []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(memory))) }

// report calls the onHole of the mapping that has the address.
func report(at uintptr) {
	for key := range watched.Range {
		m, _ := key.(*Mapping)
		if at-address(m.Memory) < uintptr(len(m.Memory)) {
			m.onHole()
		}
	}
}

// ReportHole is for a system call that has failed on the memory with EFAULT.
func ReportHole(memory []byte) { report(address(memory)) }

// Try runs touch, which may use clients' memory. At a hole it stops touch as a panic would, and returns ErrHole.
// The mapping's owner has then been told.
func Try(touch func()) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		cause := recover()
		if cause == nil {
			return
		}
		fault, isFault := cause.(interface{ Addr() uintptr })
		if !isFault {
			panic(cause)
		}
		// If nobody is left to tell, a deferred call of touch has let the mapping be closed already.
		report(fault.Addr())
		err = ErrHole
	}()
	touch()
	return nil
}

// Copy is copy inside Try.
func Copy(to, from []byte) error {
	return Try(func() { copy(to, from) })
}
