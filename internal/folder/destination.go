package folder

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"p2pd/internal/proto"
)

// destination is where a source goes.
type destination struct {
	listing Listing
	// folder is the one that takes the source's contents, as the user wrote it. It may not exist yet.
	folder string
	// file is the name in it of a source that is one file, and namedFile means that the user gave that name.
	file      string
	namedFile bool
	// prune and origin are as in Options.
	prune  bool
	origin string
}

// CheckPath refuses what could be the destination of no source, so that nobody waits for one in vain.
func CheckPath(path string, prune bool) error {
	info, err := os.Stat(path)
	link, _ := os.Readlink(path)
	switch {
	case path == "":
		return proto.Errorf(proto.Invalid, "the path is empty")
	case err != nil && (link != "" || errors.Is(err, fs.ErrNotExist)):
		return nil
	case err != nil:
		return err
	case info.IsDir() && prune:
		return checkPrunable(path, info)
	case info.IsDir():
		return nil
	case !info.Mode().IsRegular() || strings.HasPrefix(link, "/proc/"): // such as /dev/stdout, which must not be replaced
		return fmt.Errorf("%s is neither a file nor a folder", path)
	}
	return nil
}

// checkPrunable refuses the folders that a slip yields, such as "$UNSET/" or "~/$UNSET".
func checkPrunable(path string, info fs.FileInfo) error {
	home, err := os.UserHomeDir()
	if err != nil {
		home = "/"
	}
	precious := ancestors(home)
	for _, folder := range []string{"/", home} {
		folderInfo, err := os.Stat(folder)
		if err == nil {
			precious = append(precious, folderInfo)
		}
	}
	for _, folder := range precious {
		if os.SameFile(folder, info) {
			return proto.Errorf(proto.Invalid, "--delete is refused for %s, which is your home folder or holds it", path)
		}
	}
	return nil
}

func locate(path string, l Listing, o Options) (destination, error) {
	cleaned, err := clean(path)
	if err != nil {
		return destination{}, err
	}
	to := destination{listing: l, folder: cleaned, prune: o.Prune, origin: o.Origin}
	err = l.validate()
	if err != nil {
		return to, err
	}
	_, err = os.Lstat(to.folder)
	occupied := err == nil && !isFolder(to.folder)
	files, _, _ := l.Totals()

	switch {
	case l.Folder && occupied:
		return to, fmt.Errorf("a folder is coming, but %s is a file, or a link to no folder", path)
	case o.Prune && files == 0:
		return to, proto.Errorf(proto.Invalid, "the source holds no files, so --delete is refused: it would only empty %s", path)
	case l.Folder:
	case isFolder(path) || strings.HasSuffix(path, "/"):
		to.file = string(l.Name)
	default:
		// The user named a file, so the folder around it is not theirs to be made equal.
		to.folder, to.file = filepath.Dir(to.folder), filepath.Base(to.folder)
		to.namedFile, to.prune = true, false
	}
	if isReserved(to.file) || isReserved(filepath.Base(to.folder)) {
		return to, proto.Errorf(proto.Invalid, "names that start with %s are kept for drafts", draftPrefix)
	}
	return to, nil
}

// place returns the path of one of the listing's entries, from the folder.
func (to destination) place(e Entry) string { return filepath.Join(".", to.file, string(e.Path)) }

// contents returns what goes into the folder, with paths from there.
func (to destination) contents() []Entry {
	if to.listing.Folder {
		return to.listing.Entries[1:]
	}
	file := to.listing.Entries[0]
	file.Path = []byte(to.file)
	return []Entry{file}
}

// shown returns a path inside the folder as the user would write it.
func (to destination) shown(path string) string { return filepath.Join(to.folder, path) }

// permissions lets the owner read and write.
func (e Entry) permissions() fs.FileMode {
	if e.Folder {
		return e.Mode.Perm() | 0o700
	}
	return e.Mode.Perm() | 0o600
}
