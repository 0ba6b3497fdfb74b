package shm

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// statBlock is the unit of st_blocks.
const statBlock = 512

// Mapping is a client's memfd in the daemon. One goroutine owns it.
type Mapping struct {
	Memory []byte
	// File is nil after DropFile, unless Check needs it.
	File *os.File

	allocated int64 // how many bytes have pages, from the front
	trapped   bool  // a touch of a hole faults
	onHole    func()
}

// Adopt maps the first size bytes of a client's file. If it succeeds, the mapping owns the file.
// One that grows is allocated from the front, as Follow finds out. Any other must be allocated already.
// onHole is called whenever a goroutine meets a hole, with whatever locks that holds.
func Adopt(file *os.File, size int64, grows bool, onHole func()) (*Mapping, error) {
	err := checkFile(file, size, grows)
	if err != nil {
		return nil, err
	}
	memory, err := mmap(file, size, 0)
	if err != nil {
		return nil, err
	}
	m := &Mapping{Memory: memory, File: file, onHole: onHole}
	err = m.watch()
	if err != nil {
		Unmap(memory)
		return nil, err
	}
	m.Follow()
	return m, nil
}

// checkFile refuses a file that could crash this process, or be filled at its expense.
func checkFile(file *os.File, size int64, grows bool) error {
	seals, err := unix.FcntlInt(file.Fd(), unix.F_GET_SEALS, 0)
	if err != nil {
		return errors.New("the descriptor is not a memfd")
	}
	var stat unix.Stat_t
	var system unix.Statfs_t
	err = errors.Join(unix.Fstat(int(file.Fd()), &stat), unix.Fstatfs(int(file.Fd()), &system))
	switch {
	case err != nil:
		return err
	case system.Type == unix.HUGETLBFS_MAGIC:
		// A hole there is filled from a pool that anyone can empty, and unmapping needs a whole number of its pages.
		return errors.New("the memfd has huge pages: create it without MFD_HUGETLB")
	case seals&unix.F_SEAL_SHRINK == 0:
		return errors.New("the memfd is not sealed against shrinking")
	case size <= 0 || size > stat.Size:
		return fmt.Errorf("the memfd has %d bytes, not %d", stat.Size, size)
	case !grows && stat.Blocks*statBlock < stat.Size:
		return errors.New("the memfd is sparse: allocate its pages before passing it")
	}
	return nil
}

// Allocated returns how many bytes of a memfd have pages.
func Allocated(file *os.File) (int64, error) {
	var stat unix.Stat_t
	err := unix.Fstat(int(file.Fd()), &stat)
	return stat.Blocks * statBlock, err
}

// measure returns how many bytes of the mapping can have pages by now.
func (m *Mapping) measure() int64 {
	allocated, _ := Allocated(m.File) // It cannot fail on an open memfd.
	return min(allocated, int64(len(m.Memory)))
}

// Follow takes up what the client has allocated since the last call, and returns all that it has. Only that may be touched.
func (m *Mapping) Follow() int64 {
	if m.allocated == int64(len(m.Memory)) {
		return m.allocated
	}
	allocated := m.measure()
	if allocated > m.allocated {
		// One call spares a fault for each page. If it fails, as it does before Linux 5.14, they fault.
		_ = unix.Madvise(m.Memory[m.allocated:allocated], unix.MADV_POPULATE_WRITE)
		m.allocated = allocated
	}
	return m.allocated
}

// Check comes before each operation that uses the mapping. Where holes do not fault, it is the only way to find them.
func (m *Mapping) Check() error {
	if !m.trapped && m.measure() < m.allocated {
		m.onHole()
		return ErrHole
	}
	return nil
}

// DropFile saves a descriptor, if the caller has no use for it.
func (m *Mapping) DropFile() {
	if m.trapped && m.allocated == int64(len(m.Memory)) {
		m.File.Close()
		m.File = nil
	}
}

// Close must wait until nothing can touch the memory.
func (m *Mapping) Close() {
	m.unwatch()
	Unmap(m.Memory)
	if m.File != nil {
		m.File.Close()
	}
}
