package client

import (
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"p2pd/internal/proto"
	"p2pd/internal/shm"
)

// Shared is memory that the daemon can read and write itself, so that a tensor in it crosses with no copy.
type Shared struct {
	id     uint64
	file   *os.File
	memory []byte

	// allShared guards these.
	users    int
	daemons  map[*Daemon]bool
	detached bool
}

var allShared struct {
	sync.Mutex
	open []*Shared
}

var regionCount atomic.Uint64

// newRegion leaves the first numbers to staging.
func newRegion() uint64 { return uint64(proto.UseRecvStaging) + regionCount.Add(1) }

// Alloc returns size bytes of zeroed shared memory. It is the Go side of Python's p2pd.empty.
func Alloc(size int) (*Shared, error) {
	if size <= 0 {
		return nil, &failure{ErrInvalid, "shared memory needs a size above 0"}
	}
	file, memory, err := allocate(int64(size))
	if err != nil {
		return nil, err
	}
	s := &Shared{id: newRegion(), file: file, memory: memory, daemons: map[*Daemon]bool{}}
	allShared.Lock()
	defer allShared.Unlock()
	allShared.open = append(allShared.open, s)
	return s, nil
}

func allocate(size int64) (*os.File, []byte, error) {
	file, err := shm.Create(size)
	if err != nil {
		return nil, nil, err
	}
	memory, err := shm.Map(file, size)
	if err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	return file, memory, nil
}

// Bytes returns the memory, any part of which may be a Tensor's Data. It must not be used after Close.
func (s *Shared) Bytes() []byte { return s.memory }

// Close frees the memory. It fails while an operation is using it.
func (s *Shared) Close() error {
	allShared.Lock()
	i, users, daemons := slices.Index(allShared.open, s), s.users, s.daemons
	if i >= 0 && users == 0 {
		allShared.open, s.daemons = slices.Delete(allShared.open, i, i+1), nil
	}
	allShared.Unlock()
	switch {
	case i < 0:
		return nil
	case users > 0:
		return &failure{ErrInvalid, "an operation is still using this shared memory"}
	}
	for d := range daemons {
		d.writing.Lock()
		if d.regions[s] {
			d.writeLocked(nil, proto.Unmap{Region: s.id})
		}
		delete(d.regions, s)
		d.writing.Unlock()
	}
	shm.Unmap(s.memory)
	return s.file.Close()
}

func address(p []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(p))) }

// shareIfShared finds the shared memory that holds data, if any does, marks it as used by op and sets place. It needs d.writing.
func (d *Daemon) shareIfShared(op *operation, data []byte, place *proto.Place) bool {
	allShared.Lock()
	i := slices.IndexFunc(allShared.open, func(s *Shared) bool { return !s.detached && address(data)-address(s.memory) < uintptr(len(s.memory)) })
	if i < 0 || !d.regions[allShared.open[i]] && len(d.regions) >= d.maxRegions {
		allShared.Unlock()
		return false
	}
	s := allShared.open[i]
	s.users++
	allShared.Unlock()
	d.share(s)
	op.shared, *place = append(op.shared, s), proto.Place{Where: proto.Shared, Region: s.id, Offset: int64(address(data) - address(s.memory))}
	return true
}

// share needs d.writing.
func (d *Daemon) share(s *Shared) {
	if !d.regions[s] {
		allShared.Lock()
		s.daemons[d], d.regions[s] = true, true
		allShared.Unlock()
		d.writeLocked(s.file, proto.Map{Region: s.id, Size: int64(len(s.memory))})
	}
}

func (s *Shared) release() {
	allShared.Lock()
	defer allShared.Unlock()
	s.users--
}

func (s *Shared) forget(d *Daemon) {
	allShared.Lock()
	defer allShared.Unlock()
	delete(s.daemons, d)
}

// detach takes the memory away from a daemon that may still be using it. It is ordinary memory from then on.
func (s *Shared) detach() error {
	allShared.Lock()
	defer allShared.Unlock()
	if s.detached {
		return nil
	}
	s.detached = true
	return shm.Detach(s.memory)
}
