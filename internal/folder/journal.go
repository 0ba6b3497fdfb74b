package folder

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strconv"
	"time"
)

type action int

// A change takes its steps in this order. So a folder that is left half way lacks files, which a loader reports,
// and never holds some of each version.
const (
	setAside   action = iota // what is at the path goes into the draft
	makeFolder               // an empty one is made at the path
	placeFile                // the draft's file goes to the path
)

// step is one rename, or one mkdir. Whether it has been taken can be seen on disk.
type step struct {
	Action action
	Path   string
	Mode   fs.FileMode // of a folder
	// Size and ModTime tell a placed file from one that somebody has written since.
	Size    int64
	ModTime time.Time
}

// journal is a change to the folder that holds a draft. It is on disk from before the first step until after the last.
type journal struct {
	*draft
	steps []step
}

func (j journal) aside(i int) string { return j.path(oldName, strconv.Itoa(i)) }

func (j journal) open() error {
	for i, s := range j.steps {
		if s.Action != placeFile {
			continue
		}
		info, err := j.home.Lstat(j.path(newName, s.Path))
		if err != nil {
			return err
		}
		j.steps[i].Size, j.steps[i].ModTime = info.Size(), info.ModTime()
	}
	err := j.home.Mkdir(j.path(oldName), 0o700)
	if err != nil {
		return err
	}
	return save(j.home, j.path(journalName), j.steps)
}

func (j journal) apply() error {
	for i, s := range j.steps {
		var err error
		switch s.Action {
		case setAside:
			err = j.home.Rename(s.Path, j.aside(i))
		case makeFolder:
			err = j.home.Mkdir(s.Path, s.Mode)
		case placeFile:
			err = j.home.Rename(j.path(newName, s.Path), s.Path)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", s.Path, withoutPath(err))
		}
	}
	return nil
}

// close makes the folder's present state final.
func (j journal) close() error {
	synced := map[string]bool{}
	for _, s := range j.steps {
		folder := filepath.Dir(s.Path)
		if !synced[folder] {
			syncFolder(j.home, folder)
			synced[folder] = true
		}
	}
	err := j.home.Remove(j.path(journalName))
	syncFolder(j.home, j.name)
	return err
}

func (j journal) taken(i int) bool {
	s := j.steps[i]
	switch s.Action {
	case setAside:
		return exists(j.home, j.aside(i))
	case makeFolder:
		return isFolderIn(j.home, s.Path)
	default:
		_, err := j.home.Lstat(j.path(newName, s.Path))
		return errors.Is(err, fs.ErrNotExist)
	}
}

func (j journal) finished() bool { return len(j.steps) == 0 || j.taken(len(j.steps)-1) }

// undo takes the steps back, and can itself be interrupted and repeated. If it comes late, people may have worked
// in the folder since, and what they wrote stays.
func (j journal) undo(late bool) error {
	for i, s := range slices.Backward(j.steps) {
		if !j.taken(i) {
			continue
		}
		now, err := j.home.Lstat(s.Path)
		vacant := isMissing(err)
		if err != nil && !vacant {
			return err
		}

		err = nil
		switch {
		case s.Action == setAside && vacant:
			err = j.home.Rename(j.aside(i), s.Path)
		case s.Action == makeFolder:
			_ = j.home.Remove(s.Path) // it stays if somebody has put a file into it
		case s.Action == placeFile && !vacant && (!late || s.describes(now)):
			err = j.home.Rename(s.Path, j.path(newName, s.Path))
		}
		if err != nil && !isMissing(err) { // otherwise somebody has removed the folder that held it
			return fmt.Errorf("%s: %w", s.Path, withoutPath(err))
		}
	}
	return j.close()
}

func (s step) describes(info fs.FileInfo) bool {
	return info.Mode().IsRegular() && info.Size() == s.Size && info.ModTime().Equal(s.ModTime)
}
