// Package folder reads a file or a folder that is to be sent, and puts one that has been received in place, whole or not at all.
//
// [Scan] makes the [Listing] of a source. At the other end, [Begin] checks the destination against that listing and makes a
// hidden draft of every file. The caller fills the files, and [Arrival.Commit] puts them in place:
//
//   - One file, or a folder that is new, takes one rename.
//   - Anything else takes many, so a journal is written first, by which they can be undone (journal.go).
//   - Where the file system allows, a stand-in shows the old contents meanwhile, so that all change at once (standin.go).
//
// An arrival that is interrupted keeps its draft (keep.go), and the next one for that place starts with those files (resume.go).
// A receiver holds a lock on its draft, by which the next one tells a live draft from one that needs [Repair].
// Refusals are of type [proto.Error], whose code gives their kind.
package folder

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
)

// maxEntries bounds a listing.
const maxEntries = 1 << 20

// Listing describes a source. Names are bytes, since a file's name need not be UTF-8.
type Listing struct {
	Name   []byte `json:"name"`
	Folder bool   `json:"folder"`
	// Entries start with the source itself, and parents come before their children.
	Entries []Entry `json:"entries"`
	Notes   []Note  `json:"notes,omitempty"`
}

// Entry is a file or a folder.
type Entry struct {
	Path    []byte      `json:"path"`
	Folder  bool        `json:"folder"`
	Size    int64       `json:"size"`
	Mode    fs.FileMode `json:"mode"`
	Tensors int         `json:"tensors"`
}

// Note is about a part of the source that does not arrive as its user might expect.
type Note struct {
	Path []byte `json:"path"`
	// What completes the sentence "PATH is …".
	What string `json:"what"`
	// LeftOut means that the listing has no entry for it.
	LeftOut bool `json:"left_out"`
}

func (n Note) String() string {
	if n.LeftOut {
		return fmt.Sprintf("%s is %s, and was left out", n.Path, n.What)
	}
	return fmt.Sprintf("%s is %s", n.Path, n.What)
}

// Totals adds up the files.
func (l Listing) Totals() (files, tensors int, bytes int64) {
	for _, e := range l.Entries {
		if !e.Folder {
			files++
			tensors += e.Tensors
			bytes += e.Size
		}
	}
	return files, tensors, bytes
}

// validate keeps every name inside the folder that the user gave, and out of the drafts.
func (l Listing) validate() error {
	name := string(l.Name)
	rooted := len(l.Entries) > 0 && len(l.Entries[0].Path) == 0 && l.Entries[0].Folder == l.Folder
	oneFile := len(l.Entries) == 1 && isInside(name) && name == filepath.Base(name)
	if !rooted || len(l.Entries) > maxEntries || !l.Folder && !oneFile {
		return fmt.Errorf("the sender's listing of %q is malformed", name)
	}
	for _, e := range l.Entries[1:] {
		if !isInside(string(e.Path)) {
			return fmt.Errorf("the sender's name %q is not inside the folder", e.Path)
		}
	}
	return nil
}

func isInside(path string) bool {
	plain := filepath.IsLocal(path) && filepath.Clean(path) == path && path != "."
	return plain && !slices.ContainsFunc(strings.Split(path, "/"), isReserved)
}
