package weights

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"p2pd/internal/proto"
)

// View is some tensors of a version, end to end and each in row-major order. They stay in memory until it is released.
type View struct {
	// Opened describes it to the client. It is a proto.Opened.
	Opened json.RawMessage

	store   *Store
	replica *replica
	tensors []*tensor
	ends    []int64
	long    []byte // a description that no frame can hold, which follows the tensors
	allowance
}

func (s *Store) view(r *replica, w proto.StoreRequest) (*View, error) {
	l := r.layout
	v := &View{store: s, replica: r}
	opened := proto.Opened{Version: r.Number, Metadata: l.metadata}
	switch {
	case w.Keys != nil && w.Branches && l.skeleton != "":
		v.tensors, opened.Skeleton = l.branches(w.Keys), l.skeleton
	case w.Keys != nil:
		for _, key := range w.Keys {
			t := l.named[tensorID{name: key}]
			if t == nil {
				return nil, proto.Errorf(proto.Mismatch, "version %d has no tensor %q", r.Number, key)
			}
			v.tensors = append(v.tensors, t)
		}
	case w.Files && l.listing != nil:
		v.tensors, opened.Listing = l.tensors, l.listing
	default:
		v.tensors = slices.DeleteFunc(slices.Clone(l.tensors), func(t *tensor) bool { return t.Filler })
		opened.Skeleton = l.skeleton
		if len(v.tensors) == 0 && l.listing != nil && l.skeleton == "" {
			return nil, proto.Errorf(proto.Mismatch, "version %d holds files, and no safetensors among them: get it with `p2pd fetch`", r.Number)
		}
	}
	if w.Like != nil && opened.Listing == nil {
		v.tensors, opened.Others = selectLike(v.tensors, *w.Like, w.Branches)
	}

	var end int64
	for _, t := range v.tensors {
		end += t.Size
		v.ends = append(v.ends, end)
	}
	if opened.Listing == nil {
		opened.Entries = l.describe(v.tensors)
	}
	return v, v.encode(opened)
}

// branches returns the tensors in the branches that the keys name.
func (l *layout) branches(keys []string) []*tensor {
	wanted := setOf(keys)
	return slices.DeleteFunc(slices.Clone(l.tensors), func(t *tensor) bool { return t.Filler || !inBranch(t.Name, wanted) })
}

// inBranch tells whether a name is one of the keys, or KEY.*, or KEY~N, which spells the same.
func inBranch(name string, keys map[string]bool) bool {
	for end := range len(name) {
		if (name[end] == '.' || name[end] == '~') && keys[name[:end]] {
			return true
		}
	}
	return keys[name]
}

// selectLike returns the tensors that a likeness selects, and the names of the others.
func selectLike(tensors []*tensor, like proto.Likeness, branches bool) (selected []*tensor, others []string) {
	wanted, ignored := setOf(like.Names), setOf(like.Ignore)
	for _, t := range tensors {
		parts := slices.DeleteFunc(strings.Split(t.Name, "."), func(part string) bool { return ignored[part] })
		bare := strings.Join(parts, ".")
		if wanted[bare] || (branches && inBranch(bare, wanted)) {
			selected = append(selected, t)
		} else {
			others = append(others, t.Name)
		}
	}
	return selected, others
}

// encode sets Opened, and puts a description that no frame can hold behind the tensors.
func (v *View) encode(opened proto.Opened) (err error) {
	v.Opened, err = json.Marshal(opened)
	if err != nil || len(v.Opened) <= proto.MaxMeta {
		return err
	}
	v.long = v.Opened
	v.Opened, err = json.Marshal(proto.Opened{Version: opened.Version, Long: &proto.Range{Offset: v.Size(), Size: int64(len(v.long))}})
	if err != nil {
		return err
	}
	v.store.mu.Lock()
	defer v.store.mu.Unlock()
	return v.store.charge(&v.allowance, int64(len(v.long)))
}

// describe marks the tensors that equal an earlier one, since only those may go into memory that is tied.
func (l *layout) describe(tensors []*tensor) []proto.Entry {
	entries, firsts := make([]proto.Entry, len(tensors)), map[xxh3.Uint128]*string{}
	for i, t := range tensors {
		digest := l.digest(t)
		entries[i] = t.Entry
		entries[i].SameAs = firsts[digest]
		if firsts[digest] == nil {
			firsts[digest] = &t.Name
		}
	}
	return entries
}

// Size is that of the tensors, in bytes.
func (v *View) Size() int64 {
	if len(v.ends) == 0 {
		return 0
	}
	return v.ends[len(v.ends)-1]
}

// Move fills p.
func (v *View) Move(p []byte, offset int64) error {
	pastTensors := offset - v.Size()
	inDescription := offset >= v.Size() && int64(len(p)) <= int64(len(v.long))-pastTensors
	if inDescription {
		copy(p, v.long[pastTensors:])
		return nil
	}

	if offset < 0 || int64(len(p)) > v.Size()-offset {
		return fmt.Errorf("%d bytes at offset %d are outside the %d that are open", len(p), offset, v.Size())
	}
	for len(p) > 0 {
		i, _ := slices.BinarySearch(v.ends, offset+1)
		t := v.tensors[i]
		s, at, run := t.locate(offset - (v.ends[i] - t.Size))
		number := s.first + int(at/pieceSize)
		if !v.replica.pieces.Has(number) {
			return fmt.Errorf("the byte at offset %d has not arrived", offset)
		}
		piece := v.replica.pieces.Memory(number)
		n := copy(p[:min(run, int64(len(p)))], piece[at%pieceSize:])
		p = p[n:]
		offset += int64(n)
	}
	return nil
}

// Release must be called once.
func (v *View) Release() {
	v.store.giveBack(&v.allowance)
	v.store.leave(v.replica)
}
