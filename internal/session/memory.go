package session

// A session's shared memory, which its goroutine maps and unmaps under no lock.

import (
	"errors"
	"os"

	"p2pd/internal/proto"
	"p2pd/internal/shm"
)

// growing is a memfd that the client allocates as it needs more: staging, or the bounce buffer. The session's goroutine owns it.
type growing struct {
	file      *os.File
	memory    []byte
	allocated int64
}

// follow takes up what the client has allocated since the last call, and returns all that it has.
func (g *growing) follow() int64 {
	size := int64(len(g.memory))
	if g.allocated == size {
		return size
	}
	allocated, err := shm.Allocated(g.file)
	allocated = min(allocated, size)
	if err == nil && allocated > g.allocated {
		shm.Populate(g.memory[g.allocated:allocated])
		g.allocated = allocated
	}
	return g.allocated
}

func (s *session) mapRegion(f proto.Map) error {
	file := s.takeFile()
	if file == nil {
		return errors.New("a region came without its descriptor")
	}
	grows := f.Use == proto.UseSendStaging || f.Use == proto.UseRecvStaging || f.Use == proto.UseBounce
	mapFile := shm.Map
	if grows {
		mapFile = shm.MapGrowing
	}
	memory, err := mapFile(file, f.Size)
	if err != nil {
		file.Close()
		return err
	}

	// Links may send from the file of a pool or of the bounce buffer, but never from a client's own tensor.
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
		s.growing[f.Use] = &growing{file: file, memory: memory}
	}
	return nil
}

// followStaging takes up what the client has allocated, before an operation that will use it.
func (s *session) followStaging(place proto.Place, use proto.Use) {
	if place.Where == proto.Staged && s.growing[use] != nil {
		s.regions.Staging(use).Limit(s.growing[use].follow())
	}
}

func (s *session) followBounce() int64 { return s.growing[proto.UseBounce].follow() }

func (s *session) unmapRegion(f proto.Unmap) error {
	memory, err := s.regions.Unmap(f)
	if err == nil {
		shm.Unmap(memory)
	}
	return err
}
