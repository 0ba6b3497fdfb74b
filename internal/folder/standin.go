package folder

// Many renames cannot be made at once, but Linux can exchange two folders. So a change goes like this:
//
//  1. A stand-in is made in a draft beside the folder: the same tree, of hard links to the same files.
//  2. The two are exchanged. To anyone who goes by the path, nothing has changed.
//  3. The real folder, now hidden, is changed.
//  4. They are exchanged again, and all of the change appears.
//  5. What others wrote into the stand-in meanwhile is carried over.
//
// Exchanging once, for a new folder, would be simpler. But a shell that works in the folder, or a container that has it
// mounted, would be left with the old one, deleted.

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// standIn is a draft in a folder's parent.
type standIn struct {
	*draft
	record
}

// record is saved before the first exchange.
type record struct {
	Folder        string // its name in the parent
	Real, StandIn uint64 // their inodes
	Contents      []mirrored
}

// newStandIn fails where the file system or the user's rights do not allow one, or if the folder holds more than limit names.
func newStandIn(path string, limit int) (*standIn, error) {
	parent, err := os.OpenRoot(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	d, err := newDraft(parent, "", "")
	if err != nil {
		parent.Close()
		return nil, err
	}
	s := &standIn{d, record{Folder: filepath.Base(path)}}
	err = s.build(limit)
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// hidden is the path of whichever of the two is not in place.
func (s *standIn) hidden() string { return s.path(standInName, s.Folder) }

func (s *standIn) build(limit int) error {
	err := s.home.Rename(s.name, standInDraft(s.Folder))
	if err != nil {
		return err
	}
	s.name = standInDraft(s.Folder)
	err = s.home.MkdirAll(s.hidden(), 0o700)
	if err != nil {
		return err
	}
	err = s.probe()
	if err != nil {
		return err
	}
	s.Contents, err = listTree(s.home, s.Folder, limit)
	if err != nil {
		return err
	}
	err = mirror(s.home, s.Folder, s.hidden(), s.Contents)
	if err != nil {
		return err
	}
	s.Real, s.StandIn = inodeOf(s.home, s.Folder), inodeOf(s.home, s.hidden())
	return save(s.home, s.path(recordName), s.record)
}

// probe saves making all the links on a file system that cannot exchange, such as NFS.
func (s *standIn) probe() error {
	err := s.home.Mkdir(s.path("probe"), 0o700)
	if err != nil {
		return err
	}
	return exchange(s.home, s.path("probe"), s.hidden())
}

// show puts the stand-in in the folder's place.
func (s *standIn) show() error {
	err := exchange(s.home, s.Folder, s.hidden())
	if err != nil {
		return errors.Join(err, s.forget())
	}
	return nil
}

// withdraw puts the real folder back.
func (s *standIn) withdraw() error {
	err := exchange(s.home, s.Folder, s.hidden())
	syncFolder(s.home, ".")
	return err
}

// settle follows withdraw. If it fails, the next receiver tries again.
func (s *standIn) settle() error {
	s.carryRemovals()
	err := s.carryWrites(".", s.inodes())
	if err != nil {
		return err
	}
	return s.forget()
}

// forget lets the draft be removed.
func (s *standIn) forget() error { return s.home.Remove(s.path(recordName)) }

func (s *standIn) close() {
	_ = s.remove() // it holds only links, which the next receiver removes
	s.home.Close()
}

func (s *standIn) inodes() map[string]uint64 {
	inodes := map[string]uint64{}
	for _, m := range s.Contents {
		inodes[m.Path] = m.Inode
	}
	return inodes
}

// carryRemovals removes from the real folder what was removed from the stand-in, unless it has changed in the real one too.
func (s *standIn) carryRemovals() {
	for _, m := range slices.Backward(s.Contents) {
		now, err := s.home.Lstat(filepath.Join(s.hidden(), m.Path))
		removed := isMissing(err) || err == nil && now.IsDir() != m.Folder
		path := filepath.Join(s.Folder, m.Path)
		if removed && inodeOf(s.home, path) == m.Inode {
			_ = s.home.Remove(path) // a folder stays if the change has put a file into it
		}
	}
}

// carryWrites moves what was written into the stand-in to the real folder, unless that name has changed in the real one too.
func (s *standIn) carryWrites(folder string, before map[string]uint64) error {
	children, err := readFolder(s.home, filepath.Join(s.hidden(), folder))
	if err != nil {
		return err
	}
	for _, child := range children {
		path := filepath.Join(folder, child.Name())
		inode, known := before[path]
		if !child.IsDir() && statOf(child).Ino == inode {
			continue
		}
		original, err := s.home.Lstat(filepath.Join(s.Folder, path))
		oldFolder := known && child.IsDir() // if it is missing, the change has deleted it
		isNew := isMissing(err) && !oldFolder
		switch {
		case err == nil && original.IsDir() && child.IsDir():
			err = s.carryWrites(path, before)
		case isNew, err == nil && statOf(original).Ino == inode && !original.IsDir() && !child.IsDir():
			err = s.home.Rename(filepath.Join(s.hidden(), path), filepath.Join(s.Folder, path))
		}
		if err != nil && !isMissing(err) {
			return err
		}
	}
	return nil
}

// repairStandIn ends the work of a receiver that was killed with a stand-in. The folder then holds what it was last seen to hold.
func (d *draft) repairStandIn() error {
	s := &standIn{draft: d}
	err := load(d.home, d.path(recordName), &s.record)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}

	inPlace, hidden := inodeOf(s.home, s.Folder), inodeOf(s.home, s.hidden())
	switch {
	case inPlace == s.StandIn && hidden == s.Real:
		err = s.undoUnseen()
		if err == nil {
			err = s.withdraw()
		}
		if err != nil {
			return err
		}
		return s.settle()
	case inPlace == s.Real && hidden == s.StandIn:
		// Removals are not carried over: the stand-in has been hidden since, and may have been taken for rubbish.
		err = s.carryWrites(".", s.inodes())
		if err != nil {
			return err
		}
	}
	return s.forget()
}

// undoUnseen undoes the change to the hidden folder.
func (s *standIn) undoUnseen() error {
	original, err := s.home.OpenRoot(s.hidden())
	if err != nil {
		return err
	}
	defer original.Close()
	names, err := draftsIn(original)
	if err != nil {
		return err
	}
	for _, name := range names {
		d := &draft{home: original, name: name}
		if d.acquire() != nil {
			continue
		}
		err = d.repairJournal(true)
		_ = d.retire() // as in repair
		if err != nil {
			return err
		}
	}
	return nil
}
