package client

import (
	"fmt"
	"os"
	"slices"

	"p2pd/internal/proto"
	"p2pd/internal/shm"
)

// workArea serves one group for as long as that has collectives in flight. Daemon.mu guards it.
type workArea struct {
	region uint64
	file   *os.File
	memory []byte
	group  *Group
	users  int
	// holders keep it mapped: the connection, and a window. Daemon.writing guards it.
	holders int
}

func (w *workArea) letGo() {
	if w.holders--; w.holders == 0 {
		w.file.Close()
		shm.Unmap(w.memory)
	}
}

func (w *workArea) area() proto.Area { return proto.Area{Region: w.region} }

// lendWorkArea needs d.writing.
func (d *Daemon) lendWorkArea(g *Group) (*workArea, error) {
	d.mu.Lock()
	i := slices.IndexFunc(d.workAreas, func(w *workArea) bool { return w.users > 0 && w.group == g })
	if i < 0 {
		i = slices.IndexFunc(d.workAreas, func(w *workArea) bool { return w.users == 0 })
	}
	if i >= 0 {
		defer d.mu.Unlock()
		w := d.workAreas[i]
		w.group, w.users = g, w.users+1
		return w, nil
	}
	d.mu.Unlock()
	if len(d.workAreas) == proto.MaxWorkAreas {
		return nil, &failure{ErrLimit, fmt.Sprintf("this client has collectives in flight in %d groups, which is the limit; a publish or a fetch that is copying counts as one", proto.MaxWorkAreas)}
	}
	file, memory, err := allocate(proto.WorkSize)
	if err != nil {
		return nil, err
	}
	w := &workArea{region: newRegion(), file: file, memory: memory, group: g, users: 1, holders: 1}
	d.writeLocked(file, proto.Map{Region: w.region, Size: proto.WorkSize, Use: proto.UseWork})
	d.workAreas = append(d.workAreas, w)
	return w, nil
}

// remapWorkAreas shares them with a new daemon. It needs d.writing.
func (d *Daemon) remapWorkAreas() {
	for _, w := range d.workAreas {
		d.writeLocked(w.file, proto.Map{Region: w.region, Size: proto.WorkSize, Use: proto.UseWork})
	}
}
