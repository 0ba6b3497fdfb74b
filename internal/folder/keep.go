package folder

// A draft whose transfer was interrupted is kept, so that the next one can go on from it:
//
//	live ── its receiver fails, or the next one finds it dead ──▶ kept ──▶ removed
//
// A kept draft never becomes live again. Later arrivals move its files into their own drafts (resume.go).

import (
	"io/fs"
	"iter"
	"math"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const (
	// minKept is the least that is worth a hidden folder on the user's disk.
	minKept = 1 << 20
	// keptFor is how long a draft waits for its command to be run again.
	keptFor = 7 * 24 * time.Hour
)

// isKept needs no lock.
func (d *draft) isKept() bool { return arrivalForm.MatchString(d.name) && d.has(keptName) }

func (d *draft) isExpired() bool {
	info, err := d.home.Lstat(d.path(keptName))
	return err == nil && time.Since(info.ModTime()) > keptFor
}

// retire keeps the draft if that is worth it, and otherwise removes it. Either way it releases the lock.
func (d *draft) retire() error {
	// With no locks, nobody could safely take it over.
	reusable := d.lock != nil && arrivalForm.MatchString(d.name) && !d.isNeededToUndo()
	if !reusable || d.arrived(minKept) < minKept {
		return d.remove()
	}

	defer d.release()
	d.endTurn()
	d.shrink() // first, since no repair looks at a draft that is marked, and a second Ctrl-C may end this process
	if !d.has(keptName) {
		err := d.home.WriteFile(d.path(keptName), nil, 0o600)
		if err != nil {
			return err
		}
	}
	return d.clear(lockName, keptName, newName)
}

// files yields the regular files that are arriving, with their paths under newName. It passes over what it cannot read.
func (d *draft) files() iter.Seq2[string, fs.FileInfo] {
	return func(yield func(string, fs.FileInfo) bool) {
		for folders := []string{"."}; len(folders) > 0; folders = folders[1:] {
			children, _ := readFolder(d.home, d.path(newName, folders[0]))
			for _, child := range children {
				path := filepath.Join(folders[0], child.Name())
				if child.IsDir() {
					folders = append(folders, path)
				} else if child.Mode().IsRegular() && !yield(path, child) {
					return
				}
			}
		}
	}
}

// arrived counts the bytes that have been written, and stops once there are enough.
func (d *draft) arrived(enough int64) (bytes int64) {
	for path, info := range d.files() {
		file, err := d.home.Open(d.path(newName, path))
		if err != nil {
			continue
		}
		bytes += TotalSize(written(file, 0, info.Size()))
		file.Close()
		if bytes >= enough {
			break
		}
	}
	return bytes
}

// shrink leaves the draft no more space than what has arrived takes. It does what it can.
func (d *draft) shrink() {
	for path, info := range d.files() {
		file, err := d.home.OpenFile(d.path(newName, path), os.O_RDWR, 0)
		if err != nil {
			continue
		}
		unreserve(file, written(file, 0, info.Size()), info.Size())
		file.Close()
	}
}

// Leftover is a kept draft.
type Leftover struct {
	// Path is absolute.
	Path string
	// Bytes is how much had arrived.
	Bytes int64
	// Own means that it is from a transfer with the same destination and origin.
	Own bool
}

// Leftovers lists the kept drafts at path and beside it.
func Leftovers(path, origin string) []Leftover {
	path, err := clean(path)
	if err != nil {
		return nil
	}
	if !isFolder(path) {
		return leftoversIn(filepath.Dir(path), filepath.Base(path), origin)
	}
	path, err = resolve(path)
	if err != nil {
		return nil
	}
	found := leftoversIn(path, ".", origin)
	if path == "/" {
		return found
	}
	return append(found, leftoversIn(filepath.Dir(path), filepath.Base(path), origin)...)
}

func leftoversIn(folder, target, origin string) (found []Leftover) {
	folder, err := resolve(folder)
	if err != nil {
		return nil
	}
	home, err := os.OpenRoot(folder)
	if err != nil {
		return nil
	}
	defer home.Close()

	for _, d := range keptIn(home) {
		own := strings.HasPrefix(d.name, commandPrefix(target, origin))
		if target == "." && !own {
			own = d.holdsOneFileFrom(origin)
		}
		found = append(found, Leftover{filepath.Join(folder, d.name), d.arrived(math.MaxInt64), own})
	}
	return found
}

// holdsOneFileFrom recognises the draft of a file that was going into the folder under the source's own name.
func (d *draft) holdsOneFileFrom(origin string) bool {
	for path := range d.files() {
		return strings.HasPrefix(d.name, commandPrefix(path, origin))
	}
	return false
}

// keptIn returns drafts whose locks it has not taken.
func keptIn(home *os.Root) (kept []*draft) {
	names, _ := draftsIn(home) // what cannot be listed cannot be used
	for _, name := range names {
		d := &draft{home: home, name: name}
		if d.isKept() {
			kept = append(kept, d)
		}
	}
	return kept
}
