package shm

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Growing is shared memory that its owner allocates from the front, as it needs more.
type Growing struct {
	File   *os.File
	Memory []byte

	allocated int64
}

// NewGrowing returns a sealed memfd of the given size, mapped, with no page yet.
func NewGrowing(size int64) (*Growing, error) {
	fd, err := unix.MemfdCreate("p2pd", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("creating shared memory: %w", err)
	}
	g := &Growing{File: os.NewFile(uintptr(fd), "p2pd shared memory")}

	err = g.File.Truncate(size)
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err == nil {
		g.Memory, err = unix.Mmap(fd, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		g.File.Close()
		return nil, fmt.Errorf("creating %d bytes of shared memory: %w", size, err)
	}
	return g, nil
}

// Grow allocates the first size bytes. They are charged to the caller.
func (g *Growing) Grow(size int64) error {
	for g.allocated < size {
		err := unix.Fallocate(int(g.File.Fd()), 0, g.allocated, size-g.allocated)
		if err == nil {
			g.allocated = size
		} else if !errors.Is(err, unix.EINTR) {
			return fmt.Errorf("allocating %d bytes of shared memory: %w", size, err)
		}
	}
	return nil
}

// Close frees the memory.
func (g *Growing) Close() {
	g.File.Close()
	Unmap(g.Memory)
}
