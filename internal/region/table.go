// Package region keeps the memory that one client has shared with the daemon. It does no I/O.
//
// A [Table] belongs to the goroutine that reads the client's frames. Its pools and buffers may be used from any.
package region

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"p2pd/chunk"
	"p2pd/internal/proto"
)

// maxStaging bounds a pool's map of slots.
const maxStaging = 1 << 30

// Table is one client's regions. An error from its methods means that the client broke the protocol.
type Table struct {
	regions          map[uint64]*region
	staging          map[proto.Use]*Pool
	spare, spareWork int
}

type region struct {
	memory []byte
	use    proto.Use
	pool   *Pool // unless it holds tensors
	users  atomic.Int32
}

// NewTable allows so many regions of tensors at once.
func NewTable(allowed int) *Table {
	return &Table{regions: map[uint64]*region{}, staging: map[proto.Use]*Pool{}, spare: allowed, spareWork: proto.MaxWorkAreas}
}

// Map adds a region. file may be nil; if it is not, it must stay open until Clear.
func (t *Table) Map(f proto.Map, memory []byte, file *os.File) error {
	r := &region{memory: memory, use: f.Use}
	switch {
	case t.regions[f.Region] != nil:
		return fmt.Errorf("region %d is mapped already", f.Region)
	case f.Use == proto.UseTensors && t.spare == 0, f.Use == proto.UseWork && t.spareWork == 0:
		return errors.New("it has mapped more regions than it was allowed")
	case f.Use == proto.UseTensors:
		t.spare--
	case f.Use == proto.UseWork && len(memory) == proto.WorkSize:
		t.spareWork--
		r.pool = newPool(memory)
	case f.Use >= proto.UseWork || t.staging[f.Use] != nil || len(memory) < chunk.MaxSize || len(memory) > maxStaging:
		return fmt.Errorf("a work area has %d bytes, and each direction takes one staging region of %d to %d", proto.WorkSize, chunk.MaxSize, maxStaging)
	default:
		r.pool = newPool(memory)
		t.staging[f.Use] = r.pool
	}
	if r.pool != nil {
		r.pool.File = file
	}
	t.regions[f.Region] = r
	return nil
}

// Unmap returns the memory of a region of tensors, which nothing will touch again.
func (t *Table) Unmap(f proto.Unmap) ([]byte, error) {
	r := t.regions[f.Region]
	if r == nil || r.users.Load() > 0 || r.pool != nil {
		return nil, fmt.Errorf("region %d is unknown or in use", f.Region)
	}
	delete(t.regions, f.Region)
	t.spare++
	return r.memory, nil
}

// Clear returns the memory of all regions. Every operation must have ended.
func (t *Table) Clear() (memories [][]byte) {
	for _, r := range t.regions {
		memories = append(memories, r.memory)
	}
	clear(t.regions)
	return memories
}

// Staging returns one direction's pool, or nil.
func (t *Table) Staging(use proto.Use) *Pool { return t.staging[use] }

// Work returns the work area with that number, or nil.
func (t *Table) Work(number uint64) *Pool {
	if r := t.regions[number]; r != nil && r.use == proto.UseWork {
		return r.pool
	}
	return nil
}

// Buffer is where a client keeps a payload: behind staging, or in Memory that the daemon can reach.
type Buffer struct {
	Staged bool
	Memory []byte
	region *region
}

// Locate finds the bytes that a client placed in a region, or behind the given pool.
func (t *Table) Locate(place proto.Place, size int64, staging *Pool) (Buffer, error) {
	switch r := t.regions[place.Region]; {
	case place.Where == proto.Staged && staging != nil:
		return Buffer{Staged: true}, nil
	case place.Where != proto.Shared:
		return Buffer{}, errors.New("the payload is neither in a region nor in staging that has been mapped")
	case r == nil || place.Offset < 0 || size > int64(len(r.memory))-place.Offset:
		return Buffer{}, fmt.Errorf("%d bytes at offset %d are outside region %d", size, place.Offset, place.Region)
	default:
		return Buffer{Memory: r.memory[place.Offset:][:size], region: r}, nil
	}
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
