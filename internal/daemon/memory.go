package daemon

// A session's shared memory. The page tables' work stays outside the daemon's lock.

import (
	"errors"
	"os"

	"p2pd/internal/proto"
	"p2pd/internal/shm"
	"p2pd/internal/wire"
)

// staging is one direction's memfd, which the client allocates as it needs more. The session's goroutine owns it.
type staging struct {
	file      *os.File
	memory    []byte
	allocated int64
}

func (s *session) mapRegion(r *wire.Reader) error {
	var f proto.Map
	f.Parse(r)
	file := s.takeFile()
	if file == nil {
		return errors.New("a region came without its descriptor")
	}
	grows, mapFile := f.Use == proto.UseSendStaging || f.Use == proto.UseRecvStaging, shm.Map
	if grows {
		mapFile = shm.MapGrowing
	}
	memory, err := mapFile(file, f.Size)
	if err != nil || f.Use == proto.UseTensors {
		file.Close()
		file = nil
	} else {
		s.backings = append(s.backings, file)
	}
	if err != nil {
		return err
	}
	if err = s.locked(r, func() error { return s.regions.Map(f, memory, file) }); err != nil {
		shm.Unmap(memory)
	} else if grows {
		s.staging[f.Use] = &staging{file: file, memory: memory, allocated: -1}
	}
	return err
}

// followStaging takes up what the client has allocated, before an operation that will use it.
func (s *session) followStaging(place proto.Place, use proto.Use) error {
	area := s.staging[use]
	if place.Where != proto.Staged || area == nil || area.allocated == int64(len(area.memory)) {
		return nil
	}
	allocated, err := shm.Allocated(area.file)
	if allocated = min(allocated, int64(len(area.memory))); err != nil || allocated <= area.allocated {
		return err
	}
	shm.Populate(area.memory[max(0, area.allocated):allocated])
	area.allocated = allocated
	s.daemon.mu.Lock()
	defer s.daemon.mu.Unlock()
	s.regions.Staging(use).Limit(allocated)
	return nil
}

func (s *session) unmapRegion(r *wire.Reader) error {
	var f proto.Unmap
	f.Parse(r)
	var memory []byte
	err := s.locked(r, func() (err error) {
		memory, err = s.regions.Unmap(f)
		return err
	})
	if err == nil {
		shm.Unmap(memory)
	}
	return err
}
