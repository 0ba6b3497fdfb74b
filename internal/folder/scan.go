package folder

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"p2pd/internal/proto"
	"p2pd/internal/safetensors"
)

// lostAndFound is at the top of an ext4 volume, and only root can read it.
const lostAndFound = "lost+found"

// Source is a file or a folder that is to be sent.
type Source struct {
	Listing Listing
	// Files has an element for each of the listing's entries, which is nil for a folder.
	Files []*File
}

// scanner walks a source.
type scanner struct {
	Source
	root string
}

// Scan lists path, following symbolic links, and checks its safetensors files.
// What a folder holds that cannot be sent is left out with a note, unless a model is incomplete without it.
func Scan(path string) (Source, error) {
	info, err := os.Stat(path)
	if err != nil {
		return Source{}, err
	}
	path, err = clean(path)
	if err != nil {
		return Source{}, err
	}
	s := &scanner{root: path}
	s.Listing = Listing{Name: []byte(filepath.Base(path)), Folder: info.IsDir()}
	switch {
	case info.IsDir():
		err = s.addFolder("", info, ancestors(path))
	case info.Mode().IsRegular():
		err = s.addFile("")
	default:
		err = fmt.Errorf("%s is neither a file nor a folder", path)
	}
	if err != nil {
		return Source{}, err
	}
	return s.Source, s.checkComplete()
}

// ancestors returns the folders above path. A link to one of them leads back to path.
func ancestors(path string) (infos []fs.FileInfo) {
	path, err := resolve(path)
	for err == nil && path != "/" {
		path = filepath.Dir(path)
		var info fs.FileInfo
		info, err = os.Stat(path)
		if err == nil {
			infos = append(infos, info)
		}
	}
	return infos
}

func (s *scanner) leaveOut(relative, what string) {
	s.Listing.Notes = append(s.Listing.Notes, Note{Path: []byte(relative), What: what, LeftOut: true})
}

func (s *scanner) add(relative string, parents []fs.FileInfo) error {
	if len(s.Listing.Entries)+len(s.Listing.Notes) >= maxEntries {
		return proto.Errorf(proto.Limit, "%s holds more than %d files", s.root, maxEntries)
	}
	path := filepath.Join(s.root, relative)
	if isReserved(filepath.Base(relative)) {
		s.leaveOut(relative, "a receiver's draft")
		return checkNoJournal(path)
	}

	info, err := os.Stat(path)
	switch {
	case isMissing(err):
		s.leaveOut(relative, describeMissing(path))
	case errors.Is(err, fs.ErrPermission):
		// A container leaves links into its /root, and outside it nobody else can tell that they dangle.
		target, linkErr := os.Readlink(path)
		if linkErr != nil {
			return err
		}
		s.leaveOut(relative, fmt.Sprintf("a link to %s, where its sender may not look", target))
	case errors.Is(err, syscall.ELOOP):
		s.leaveOut(relative, "a loop of links")
	case err != nil:
		return err
	case info.Mode().IsRegular():
		return s.addFile(relative)
	case !info.IsDir():
		s.leaveOut(relative, describeSpecial(info.Mode()))
	case slices.ContainsFunc(parents, func(parent fs.FileInfo) bool { return os.SameFile(parent, info) }):
		s.leaveOut(relative, "a link to a folder that holds it")
	default:
		return s.addFolder(relative, info, parents)
	}
	return nil
}

func describeMissing(path string) string {
	target, err := os.Readlink(path)
	if err != nil {
		return "no longer there"
	}
	return fmt.Sprintf("a link to %s, which does not exist", target)
}

func describeSpecial(mode fs.FileMode) string {
	switch mode.Type() {
	case fs.ModeSocket:
		return "a socket"
	case fs.ModeNamedPipe:
		return "a named pipe"
	}
	return "a device"
}

func checkNoJournal(draft string) error {
	_, err := os.Lstat(filepath.Join(draft, journalName))
	if err == nil && arrivalForm.MatchString(filepath.Base(draft)) {
		return fmt.Errorf("%s is half written: a receiver is changing it, or was killed doing so; the next `recv` or `fetch` into it puts it right", filepath.Dir(draft))
	}
	return nil
}

func (s *scanner) addFolder(relative string, info fs.FileInfo, parents []fs.FileInfo) error {
	children, err := os.ReadDir(filepath.Join(s.root, relative))
	if errors.Is(err, fs.ErrPermission) && filepath.Base(relative) == lostAndFound {
		s.leaveOut(relative, "the file system's own")
		return nil
	}
	if err != nil {
		return err
	}
	s.Listing.Entries = append(s.Listing.Entries, Entry{Path: []byte(relative), Folder: true, Mode: info.Mode().Perm()})
	s.Files = append(s.Files, nil)

	parents = append(parents, info)
	for _, child := range children {
		err := s.add(filepath.Join(relative, child.Name()), parents)
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *scanner) addFile(relative string) error {
	f, err := inspect(filepath.Join(s.root, relative))
	if err != nil {
		return err
	}
	switch {
	case f.invalid == nil:
	case isHidden(relative): // such as macOS's ._model.safetensors, or an empty marker in Hugging Face's .no_exist
	case errors.Is(f.invalid, safetensors.ErrLFSPointer) && s.Listing.Folder:
		s.Listing.Notes = append(s.Listing.Notes, Note{Path: []byte(relative), What: "a Git LFS pointer, whose weights `git lfs pull` would get"})
	default:
		return fmt.Errorf("%s is not a valid safetensors file: %w", f.path, f.invalid)
	}
	s.Listing.Entries = append(s.Listing.Entries, Entry{Path: []byte(relative), Size: f.info.Size(), Mode: f.info.Mode().Perm(), Tensors: len(f.Tensors)})
	s.Files = append(s.Files, f)
	return nil
}

func isHidden(relative string) bool { return strings.Contains("/"+relative, "/.") }

// checkComplete refuses a source whose model is missing, or some shards of it. One of several formats may be.
func (s *scanner) checkComplete() error {
	noted := map[string]bool{}
	for _, note := range s.Listing.Notes {
		noted[string(note.Path)] = true
	}
	if len(noted) == 0 {
		return nil
	}
	present := map[string]map[weights]bool{} // by folder
	for _, e := range s.Listing.Entries {
		folder, name := filepath.Split(string(e.Path))
		w, ok := parseWeights(name)
		if !ok || e.Folder || w.index || !w.certain() || noted[string(e.Path)] {
			continue
		}
		if present[folder] == nil {
			present[folder] = map[weights]bool{}
		}
		present[folder][w] = true
	}

	for _, note := range s.Listing.Notes {
		folder, name := filepath.Split(string(note.Path))
		w, ok := parseWeights(name)
		if !ok || !w.certain() || isHidden(string(note.Path)) {
			continue
		}
		brokenSet := w.shards != "" && present[folder][w]
		onlyModel := len(present) == 0 || w.standard() && len(present[folder]) == 0
		if brokenSet || onlyModel {
			return fmt.Errorf("the weights are incomplete: %s is %s", filepath.Join(s.root, string(note.Path)), note.What)
		}
	}
	return nil
}
