package weights

import (
	"fmt"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"p2pd/internal/proto"
)

const (
	// Memory of this size is mapped: on Go's heap it would count double, and go back to the system late.
	mappedFrom = 1 << 20

	// A description is charged describedCost times its JSON, for its indexes. The hashes in it pay for the pieces' bookkeeping.
	describedCost = 8
	leastCost     = 4 << 10
)

var errLongDescription = proto.Errorf(proto.Limit,
	"the names, shapes and hashes of all ranks take more than %d MiB: publish the model in parts, under several names", proto.MaxDescription>>20)

// allowance is memory that counts against the limit.
type allowance struct {
	charged  int64
	mappings [][]byte
}

// charge needs s.mu.
func (s *Store) charge(a *allowance, bytes int64) error {
	if short := bytes - (s.config.Limit - s.used); short > 0 {
		s.makeRoom(short)
	}
	if bytes > s.config.Limit-s.used {
		return s.full(bytes)
	}
	s.used += bytes
	a.charged += bytes
	return nil
}

// chargeDescription makes room for so many bytes of JSON before they are read.
func (s *Store) chargeDescription(a *allowance, bytes int64) error {
	if bytes > proto.MaxDescription {
		return errLongDescription
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.charge(a, describedCost*bytes)
}

// giveBack is refund for a caller that does not hold s.mu.
func (s *Store) giveBack(a *allowance) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refund(a)
}

func (s *Store) full(bytes int64) error {
	size := func(bytes int64) string { return humanize.IBytes(uint64(bytes)) }
	remedy := "raise --store-limit"
	if bytes <= s.config.Limit {
		remedy = fmt.Sprintf("delete versions, close those that are open, lower --store-keep (%d), or raise --store-limit", s.config.Keep)
	}
	err := proto.Errorf(proto.Limit, "the store of node %q has no room for %s: it holds %s of %s, and that stays; %s",
		s.config.Node, size(bytes), size(s.used), size(s.config.Limit), remedy)
	return proto.Blame(proto.AtNode(s.config.Node), err)
}

// allocate needs s.mu. Pages are touched only as they are written.
func (s *Store) allocate(a *allowance, bytes int64) ([]byte, error) {
	if err := s.charge(a, bytes); err != nil {
		return nil, err
	}
	if bytes < mappedFrom {
		return make([]byte, bytes), nil
	}
	memory, err := unix.Mmap(-1, 0, int(bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		s.used -= bytes
		a.charged -= bytes
		err = proto.Errorf(proto.Limit, "node %q cannot allocate %s: %v", s.config.Node, humanize.IBytes(uint64(bytes)), err)
		return nil, proto.Blame(proto.AtNode(s.config.Node), err)
	}
	_ = unix.Madvise(memory, unix.MADV_HUGEPAGE) // it only saves faults
	a.mappings = append(a.mappings, memory)
	return memory, nil
}

// refund needs s.mu. Unmapping gigabytes takes too long to do under it.
func (s *Store) refund(a *allowance) {
	mappings := a.mappings
	s.used -= a.charged
	*a = allowance{}
	if len(mappings) > 0 {
		s.outsideLock(func() { unmap(mappings) })
	}
}

func unmap(mappings [][]byte) {
	for _, memory := range mappings {
		_ = unix.Munmap(memory) // it fails only for memory that Mmap did not return
	}
}
