// Package shm makes and maps the memory that a client shares with its daemon:
// a memfd whose pages the client allocates, sealed so that it cannot shrink.
//
// The client calls [Create] and [Map]. The daemon, which must not trust it, calls [Adopt], and touches the memory only inside [Try].
package shm

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Create returns a sealed memfd of the given size. Its pages are charged to the caller.
func Create(size int64) (*os.File, error) {
	fd, err := unix.MemfdCreate("p2pd", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("creating shared memory: %w", err)
	}
	file := os.NewFile(uintptr(fd), "p2pd shared memory")
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Fallocate(fd, 0, 0, size)
	}
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		file.Close()
		return nil, fmt.Errorf("allocating %d bytes of shared memory: %w", size, err)
	}
	return file, nil
}

// Map maps a file that Create has returned.
func Map(file *os.File, size int64) ([]byte, error) { return mmap(file, size, unix.MAP_POPULATE) }

func mmap(file *os.File, size int64, flags int) ([]byte, error) {
	memory, err := unix.Mmap(int(file.Fd()), 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|flags)
	if err != nil {
		return nil, fmt.Errorf("mapping %d bytes of shared memory: %w", size, err)
	}
	return memory, nil
}

// Unmap releases what Map returned.
func Unmap(memory []byte) {
	_ = unix.Munmap(memory) // it fails only for memory that Map did not return
}

// Detach puts a private copy of memory at the same address, so that no other process can read or change it any more.
func Detach(memory []byte) error {
	size := uintptr(len(memory))
	private, err := unix.MmapPtr(-1, 0, nil, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	copy(unsafe.Slice((*byte)(private), size), memory)
	_, err = unix.MremapPtr(private, size, unsafe.Pointer(&memory[0]), size, unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED)
	return err
}
