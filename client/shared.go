package client

import (
	"cmp"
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
	open []*Shared // by address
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
	allShared.open = slices.Insert(allShared.open, startingThrough(memory), s)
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
	i := slices.Index(allShared.open, s)
	users, daemons := s.users, s.daemons
	if i >= 0 && users == 0 {
		allShared.open = slices.Delete(allShared.open, i, i+1)
		s.daemons = nil
	}
	allShared.Unlock()
	switch {
	case i < 0:
		return nil
	case users > 0:
		return &failure{ErrInvalid, "an operation is still using this shared memory"}
	}

	for d := range daemons {
		d.unmapShared(s)
	}
	shm.Unmap(s.memory)
	return s.file.Close()
}

func address(p []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(p))) }

// startingThrough returns how many of the open ones start at or below data. It needs allShared.
func startingThrough(data []byte) int {
	count, _ := slices.BinarySearchFunc(allShared.open, address(data)+1, func(s *Shared, at uintptr) int {
		return cmp.Compare(address(s.memory), at)
	})
	return count
}

// holderOf returns the shared memory that data is in, or nil. It needs allShared.
func holderOf(data []byte) *Shared {
	count := startingThrough(data)
	if count == 0 || len(data) == 0 {
		return nil
	}
	s := allShared.open[count-1]
	if address(data)-address(s.memory) >= uintptr(len(s.memory)) {
		return nil
	}
	return s
}

// pin keeps the shared memory that any of the tensors are in from being closed, whichever way their bytes then take.
func pin(tensors ...Tensor) (pinned []*Shared) {
	allShared.Lock()
	defer allShared.Unlock()
	var last *Shared
	for _, t := range tensors {
		s := holderOf(t.Data)
		if s != nil && s != last {
			s.users++
			pinned = append(pinned, s)
			last = s
		}
	}
	return pinned
}

func unpin(pinned []*Shared) {
	allShared.Lock()
	defer allShared.Unlock()
	for _, s := range pinned {
		s.users--
	}
}

// placeShared returns the place of pinned data, if it is in shared memory that the daemon has mapped, or now may map.
// It needs d.writing.
func (d *Daemon) placeShared(data []byte) (proto.Place, bool) {
	allShared.Lock()
	s := holderOf(data)
	usable := s != nil && !s.detached && (d.regions[s] || len(d.regions) < d.maxRegions)
	if usable {
		s.daemons[d] = true
	}
	allShared.Unlock()
	if !usable {
		return proto.Place{}, false
	}

	if !d.regions[s] {
		d.regions[s] = true
		d.writeLocked(s.file, proto.Map{Region: s.id, Size: int64(len(s.memory))})
	}
	return proto.Place{Where: proto.Shared, Region: s.id, Offset: int64(address(data) - address(s.memory))}, true
}

func (d *Daemon) unmapShared(s *Shared) {
	d.writing.Lock()
	defer d.writing.Unlock()
	if d.regions[s] {
		d.writeLocked(nil, proto.Unmap{Region: s.id})
	}
	delete(d.regions, s)
}

// forgetShared follows the end of a daemon, which has then mapped none. It needs d.writing.
func (d *Daemon) forgetShared() {
	allShared.Lock()
	defer allShared.Unlock()
	for s := range d.regions {
		delete(s.daemons, d)
	}
	clear(d.regions)
}

// detachShared takes an operation's memory away from a daemon that may still be using it. It is ordinary memory from then on.
// It needs d.writing.
func (d *Daemon) detachShared(op *operation) (err error) {
	allShared.Lock()
	defer allShared.Unlock()
	for _, s := range op.shared {
		if d.regions[s] && !s.detached {
			s.detached = true
			err = errors.Join(err, shm.Detach(s.memory))
		}
	}
	return err
}
