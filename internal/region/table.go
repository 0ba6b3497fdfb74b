// Package region keeps the memory that one client has shared with the daemon. It does no I/O.
//
// A [Table] belongs to the goroutine that reads the client's frames. Its pools and buffers may be used from any.
package region

import (
	"errors"
	"fmt"
	"math/bits"
	"os"
	"sync/atomic"

	"p2pd/chunk"
	"p2pd/internal/proto"
)

// maxStaging bounds a pool's map of slots.
const maxStaging = 1 << 30

// Table is one client's regions. An error from its methods means that the client broke the protocol.
type Table struct {
	// BounceAllocated, if set, returns how many bytes of the bounce buffer have pages by now. Otherwise all have.
	BounceAllocated func() int64

	regions          map[uint64]*region
	staging          map[proto.Use]*Pool
	spare, spareWork int
	hasBounce        bool
	hasBank          [proto.MaxBanks]bool
}

type region struct {
	memory []byte
	use    proto.Use
	file   *os.File
	usable int64           // how far places may reach
	areas  map[int64]*Pool // the work areas that have been used, by offset
	users  atomic.Int32
}

// NewTable allows so many regions of tensors at once.
func NewTable(allowed int) *Table {
	return &Table{regions: map[uint64]*region{}, staging: map[proto.Use]*Pool{}, spare: allowed, spareWork: proto.MaxWorkAreas}
}

var errTooMany = errors.New("it has mapped more regions than it was allowed")

// Map adds a region. file may be nil; if it is not, it must stay open while any operation may use it.
func (t *Table) Map(f proto.Map, memory []byte, file *os.File) error {
	if t.regions[f.Region] != nil {
		return fmt.Errorf("region %d is mapped already", f.Region)
	}
	r := &region{memory: memory, use: f.Use, file: file}
	err := t.admit(r)
	if err == nil {
		t.regions[f.Region] = r
	}
	return err
}

func (t *Table) admit(r *region) error {
	switch r.use {
	case proto.UseTensors:
		return t.admitTensors(r)
	case proto.UseSendStaging, proto.UseRecvStaging:
		return t.admitStaging(r)
	case proto.UseWork:
		return t.admitWork(r)
	case proto.UseBounce:
		return t.admitBounce(r)
	case proto.UseBank:
		return t.admitBank(r)
	}
	return fmt.Errorf("%d is not a use for a region", r.use)
}

func (t *Table) admitTensors(r *region) error {
	if t.spare == 0 {
		return errTooMany
	}
	t.spare--
	r.usable = int64(len(r.memory))
	return nil
}

func (t *Table) admitStaging(r *region) error {
	if t.staging[r.use] != nil || len(r.memory) < chunk.MaxSize || len(r.memory) > maxStaging {
		return fmt.Errorf("each direction takes one staging region of %d to %d bytes", chunk.MaxSize, maxStaging)
	}
	t.staging[r.use] = r.newPool(0, int64(len(r.memory)))
	return nil
}

func (t *Table) admitWork(r *region) error {
	if len(r.memory) != proto.WorkSize {
		return fmt.Errorf("a work area has %d bytes", proto.WorkSize)
	}
	if t.spareWork == 0 {
		return errTooMany
	}
	t.spareWork--
	r.areas = map[int64]*Pool{}
	return nil
}

func (t *Table) admitBounce(r *region) error {
	if t.hasBounce || len(r.memory) != proto.BounceSize {
		return fmt.Errorf("a client has one bounce buffer, of %d bytes", proto.BounceSize)
	}
	t.hasBounce = true
	if t.BounceAllocated == nil {
		r.usable = proto.BounceSize
	}
	return nil
}

func (t *Table) admitBank(r *region) error {
	k := bits.TrailingZeros(uint(len(r.memory) / proto.SmallWorkSize))
	if k >= proto.MaxBanks || t.hasBank[k] || len(r.memory) != proto.SmallWorkSize<<k {
		return fmt.Errorf("a client has one bank for each k below %d, of 2^k areas of %d bytes", proto.MaxBanks, proto.SmallWorkSize)
	}
	t.hasBank[k] = true
	r.areas = map[int64]*Pool{}
	return nil
}

func (r *region) newPool(offset, size int64) *Pool {
	pool := newPool(r.memory[offset:][:size])
	pool.File, pool.FileOffset = r.file, offset
	return pool
}

// Unmap forgets a region of tensors, which nothing will touch again.
func (t *Table) Unmap(f proto.Unmap) error {
	r := t.regions[f.Region]
	if r == nil || r.users.Load() > 0 || r.use != proto.UseTensors {
		return fmt.Errorf("region %d is unknown or in use", f.Region)
	}
	delete(t.regions, f.Region)
	t.spare++
	return nil
}

// Staging returns one direction's pool, or nil.
func (t *Table) Staging(use proto.Use) *Pool { return t.staging[use] }

// Work returns the work area at that place, or nil.
func (t *Table) Work(area proto.Area) *Pool {
	r := t.regions[area.Region]
	if r == nil || r.areas == nil {
		return nil
	}
	size := int64(proto.WorkSize)
	if r.use == proto.UseBank {
		size = proto.SmallWorkSize
	}
	if area.Offset < 0 || area.Offset >= int64(len(r.memory)) || area.Offset%size != 0 {
		return nil
	}
	if r.areas[area.Offset] == nil {
		r.areas[area.Offset] = r.newPool(area.Offset, size)
	}
	return r.areas[area.Offset]
}

// WorkMemory returns all of a work area or a bank, or nil.
func (t *Table) WorkMemory(number uint64) []byte {
	r := t.regions[number]
	if r == nil || r.areas == nil {
		return nil
	}
	return r.memory
}

// Buffer is where a client keeps a payload: behind staging, or in Memory that the daemon can reach.
type Buffer struct {
	Staged bool
	Memory []byte
	// File, if set, has Memory at FileOffset, and links may send from it.
	File       *os.File
	FileOffset int64

	region *region
}

// Locate finds the bytes that a client placed in a region, or behind the given pool.
func (t *Table) Locate(place proto.Place, size int64, staging *Pool) (Buffer, error) {
	if place.Where == proto.Staged && staging != nil {
		return Buffer{Staged: true}, nil
	}
	if place.Where != proto.Shared {
		return Buffer{}, errors.New("the payload is neither in a region nor in staging that has been mapped")
	}
	r := t.regions[place.Region]
	if r == nil || !t.reaches(r, place.Offset, size) {
		return Buffer{}, fmt.Errorf("%d bytes at offset %d are outside region %d", size, place.Offset, place.Region)
	}
	return Buffer{Memory: r.memory[place.Offset:][:size], File: r.file, FileOffset: place.Offset, region: r}, nil
}

// reaches reports whether a payload may lie there. It looks at the bounce buffer again only if that must have grown.
func (t *Table) reaches(r *region, offset, size int64) bool {
	if offset < 0 || size < 0 {
		return false
	}
	if size > r.usable-offset && r.use == proto.UseBounce && t.BounceAllocated != nil {
		r.usable = t.BounceAllocated()
	}
	return size <= r.usable-offset
}

// Hold keeps the buffer's region from being unmapped until Release.
func (b Buffer) Hold() {
	if b.region != nil {
		b.region.users.Add(1)
	}
}

// Release undoes Hold.
func (b Buffer) Release() {
	if b.region != nil {
		b.region.users.Add(-1)
	}
}
