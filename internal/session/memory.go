package session

// A session's shared memory, which its goroutine maps and unmaps under no lock.

import (
	"cmp"
	"errors"
	"fmt"

	"p2pd/internal/proto"
	"p2pd/internal/shm"
)

func (s *session) mapRegion(f proto.Map) error {
	err := s.collectFile()
	if err != nil {
		return err
	}
	file := s.popFile()
	if file == nil {
		return errors.New("a region came without its descriptor")
	}
	grows := f.Use == proto.UseSendStaging || f.Use == proto.UseRecvStaging || f.Use == proto.UseBounce
	mapping, err := shm.Adopt(file, f.Size, grows, s.metHole)
	if err != nil {
		file.Close()
		return err
	}

	// Links may send from the file of a pool or of the bounce buffer, but never from a client's own tensor.
	if f.Use == proto.UseTensors {
		mapping.DropFile()
		file = nil
	}
	err = s.regions.Map(f, mapping.Memory, file)
	if err != nil {
		mapping.Close()
		return err
	}
	s.mappings[f.Region] = mapping
	if grows {
		s.growing[f.Use] = mapping
	}
	return nil
}

// metHole drops the client. Some bytes have been lost, so it is told of no further success.
func (s *session) metHole() {
	s.queueLast(proto.Fatal{Reason: shm.ErrHole.Error()})
	s.interrupt(shm.ErrHole)
}

// checkRegion leaves it to the table to refuse a number that names no region.
func (s *session) checkRegion(region uint64) error {
	if s.mappings[region] == nil {
		return nil
	}
	return s.mappings[region].Check()
}

func (s *session) checkPlace(place proto.Place) error {
	if place.Where != proto.Shared {
		return nil
	}
	return s.checkRegion(place.Region)
}

func (s *session) checkCollective(f proto.Collective) error {
	return cmp.Or(s.checkPlace(f.In), s.checkPlace(f.Out), s.checkPlace(f.Marks), s.checkRegion(f.Work.Region))
}

// preparePlace comes before a message. It takes up the staging that the client has allocated for it.
func (s *session) preparePlace(place proto.Place, use proto.Use) error {
	staging := s.growing[use]
	if place.Where != proto.Staged || staging == nil {
		return s.checkPlace(place)
	}
	s.regions.Staging(use).Limit(staging.Follow())
	return staging.Check()
}

func (s *session) followBounce() int64 { return s.growing[proto.UseBounce].Follow() }

func (s *session) unmapRegion(f proto.Unmap) error {
	err := s.regions.Unmap(f)
	if err == nil {
		s.mappings[f.Region].Close()
		delete(s.mappings, f.Region)
	}
	return err
}

// adoptFile maps the memfd that came with a frame, and is wholly allocated. what names it in an error.
func (s *session) adoptFile(what string, size int64) (*shm.Mapping, error) {
	err := s.collectFile()
	if err != nil {
		return nil, err
	}
	file := s.popFile()
	if file == nil {
		return nil, fmt.Errorf("%s came without its descriptor", what)
	}
	mapping, err := shm.Adopt(file, size, false, s.metHole)
	if err != nil {
		file.Close()
		return nil, fmt.Errorf("%s cannot be used: %w", what, err)
	}
	mapping.DropFile()
	return mapping, nil
}
