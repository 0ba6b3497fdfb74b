// Package shm makes and maps the memory that a client shares with its daemon:
// a memfd whose pages the client allocates, sealed so that it cannot shrink.
package shm

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// statBlock is the unit of st_blocks.
const statBlock = 512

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

// Map maps the first size bytes of file. It refuses a file that could shrink,
// which would crash this process, or one with holes, which would be filled at this process's expense.
func Map(file *os.File, size int64) ([]byte, error) { return mapSealed(file, size, true) }

// MapGrowing is Map for a file whose owner allocates it from the front, as needed. Only what is Allocated may be touched.
func MapGrowing(file *os.File, size int64) ([]byte, error) { return mapSealed(file, size, false) }

// Allocated returns how many bytes of file have pages.
func Allocated(file *os.File) (int64, error) {
	var stat unix.Stat_t
	err := unix.Fstat(int(file.Fd()), &stat)
	return stat.Blocks * statBlock, err
}

// Populate maps allocated pages in one call, in place of a fault for each.
func Populate(memory []byte) {
	_ = unix.Madvise(memory, unix.MADV_POPULATE_WRITE) // before Linux 5.14 they fault
}

func mapSealed(file *os.File, size int64, whole bool) ([]byte, error) {
	fd, flags := file.Fd(), unix.MAP_SHARED
	if whole {
		flags |= unix.MAP_POPULATE
	}
	seals, err := unix.FcntlInt(fd, unix.F_GET_SEALS, 0)
	if err != nil {
		return nil, errors.New("the descriptor is not a memfd")
	}
	var stat unix.Stat_t
	if err := unix.Fstat(int(fd), &stat); err != nil {
		return nil, err
	}
	switch {
	case seals&unix.F_SEAL_SHRINK == 0:
		return nil, errors.New("the memfd is not sealed against shrinking")
	case size <= 0 || size > stat.Size:
		return nil, fmt.Errorf("the memfd has %d bytes, not %d", stat.Size, size)
	case whole && stat.Blocks*statBlock < stat.Size:
		return nil, errors.New("the memfd is sparse: allocate its pages before passing it")
	}
	memory, err := unix.Mmap(int(fd), 0, int(size), unix.PROT_READ|unix.PROT_WRITE, flags)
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
