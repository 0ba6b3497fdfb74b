package session

// A session's shared memory, which its goroutine maps and unmaps under no lock.

import (
	"errors"
	"os"

	"p2pd/internal/proto"
	"p2pd/internal/shm"
)

// staging is one direction's memfd, which the client allocates as it needs more. The session's goroutine owns it.
type staging struct {
	file      *os.File
	memory    []byte
	allocated int64
}

func (s *session) mapRegion(f proto.Map) error {
	file := s.takeFile()
	if file == nil {
		return errors.New("a region came without its descriptor")
	}
	grows := f.Use == proto.UseSendStaging || f.Use == proto.UseRecvStaging
	mapFile := shm.Map
	if grows {
		mapFile = shm.MapGrowing
	}
	memory, err := mapFile(file, f.Size)
	if err != nil {
		file.Close()
		return err
	}

	// Links may send from the file of a pool, but never from a client's own tensor.
	if f.Use == proto.UseTensors {
		file.Close()
		file = nil
	} else {
		s.backings = append(s.backings, file)
	}
	err = s.regions.Map(f, memory, file)
	if err != nil {
		shm.Unmap(memory)
		return err
	}
	if grows {
		s.staging[f.Use] = &staging{file: file, memory: memory, allocated: -1}
	}
	return nil
}

// followStaging takes up what the client has allocated, before an operation that will use it.
func (s *session) followStaging(place proto.Place, use proto.Use) error {
	area := s.staging[use]
	if place.Where != proto.Staged || area == nil || area.allocated == int64(len(area.memory)) {
		return nil
	}
	allocated, err := shm.Allocated(area.file)
	allocated = min(allocated, int64(len(area.memory)))
	if err != nil || allocated <= area.allocated {
		return err
	}
	shm.Populate(area.memory[max(0, area.allocated):allocated])
	area.allocated = allocated
	s.regions.Staging(use).Limit(allocated)
	return nil
}

func (s *session) unmapRegion(f proto.Unmap) error {
	memory, err := s.regions.Unmap(f)
	if err == nil {
		shm.Unmap(memory)
	}
	return err
}
