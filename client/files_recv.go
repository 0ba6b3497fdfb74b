package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"p2pd/internal/proto"
)

// draftPrefix marks what has not all arrived. A receiver that is killed leaves it behind, so a sender skips it.
const draftPrefix = ".p2pd-partial-"

// RecvPath receives what a [Daemon.SendPath] on another node sends. Nothing appears until all of it has arrived and is on disk.
//
// A file replaces path, or goes into it if path is a folder or ends in a slash. A folder becomes path;
// if that exists, the files that came replace those of the same names and the others stay.
func (d *Daemon) RecvPath(ctx context.Context, path, node string, options FileOptions) (FileSummary, error) {
	var summary FileSummary
	err := checkDestination(path)
	if err == nil {
		err = d.meet(ctx, receiverRank, node, options, func(ctx context.Context, t *fileTransfer) (err error) {
			summary, err = t.receive(ctx, path)
			return err
		})
	}
	if err != nil {
		return FileSummary{}, fmt.Errorf("receive from node %q: %w", node, err)
	}
	return summary, nil
}

// checkDestination fails before the wait for the sender, where it can.
func checkDestination(path string) error {
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is neither a file nor a folder", path)
	}
	if errors.Is(err, fs.ErrNotExist) && path != "" {
		return nil
	}
	return err
}

func (t *fileTransfer) receive(ctx context.Context, path string) (FileSummary, error) {
	var l listing
	if err := t.hear(ctx, listingTag, &l); err != nil {
		return FileSummary{}, err
	}
	if err := l.validate(); err != nil {
		return FileSummary{}, err
	}
	a, err := newArrival(path, l)
	if err != nil {
		return FileSummary{}, err
	}
	defer a.discard()
	summary, err := t.eachFile(ctx, l, func(ctx context.Context, tag int64, e listed) error { return t.recvFile(ctx, tag, a, e) })
	if err == nil {
		err = a.commit()
	}
	if err != nil {
		return FileSummary{}, err
	}
	summary.Path, summary.Elapsed = a.target, time.Since(t.started)
	_ = t.tell(ctx, receiptTag, true) // the files are in place, whether or not the sender is still there to hear it
	return summary, nil
}

// validate keeps every name inside the folder that the user gave.
func (l listing) validate() error {
	name := string(l.Name)
	if len(l.Entries) == 0 || len(l.Entries) > maxFiles || len(l.Entries[0].Path) > 0 || l.Entries[0].Folder != l.Folder ||
		!l.Folder && (len(l.Entries) > 1 || !filepath.IsLocal(name) || name != filepath.Base(name) || name == ".") {
		return fmt.Errorf("the sender's listing of %q is malformed", name)
	}
	for _, e := range l.Entries[1:] {
		if path := string(e.Path); !filepath.IsLocal(path) || filepath.Clean(path) != path || path == "." {
			return fmt.Errorf("the sender's name %q is not inside the folder", path)
		}
	}
	return nil
}

// arrival is a hidden draft beside the target, or inside it, so that renaming puts it in place.
type arrival struct {
	listing listing
	target  string
	merge   bool     // the target is a folder that exists
	root    *os.Root // holds the draft; no name or link leads out of it
	draft   string
}

func newArrival(path string, l listing) (*arrival, error) {
	a := &arrival{listing: l, target: filepath.Clean(path), draft: draftPrefix + rand.Text()}
	info, err := os.Stat(a.target)
	isFolder := err == nil && info.IsDir()
	switch {
	case l.Folder && err == nil && !isFolder:
		return nil, fmt.Errorf("a folder is coming, but %s is a file", path)
	case !l.Folder && (isFolder || strings.HasSuffix(path, "/")):
		a.target = filepath.Join(path, string(l.Name))
	}
	if resolved, err := filepath.EvalSymlinks(a.target); err == nil {
		a.target = resolved
	}
	home := filepath.Dir(a.target)
	if a.merge = l.Folder && isFolder; a.merge {
		home = a.target
	}
	if err := os.MkdirAll(home, 0o777); err != nil { //nolint:gosec // the umask applies, as for mkdir
		return nil, err
	}
	if a.root, err = os.OpenRoot(home); err != nil {
		return nil, err
	}
	if err := a.prepare(); err != nil {
		a.discard()
		return nil, fmt.Errorf("writing %s: %w", a.target, err)
	}
	return a, nil
}

func (a *arrival) drafted(e listed) string { return filepath.Join(a.draft, string(e.Path)) }

func (a *arrival) final(e listed) string {
	if a.merge {
		return filepath.Join(".", string(e.Path))
	}
	return filepath.Join(filepath.Base(a.target), string(e.Path))
}

// prepare makes every folder and file at its full size, so that a full disk or a clash shows before any byte moves.
func (a *arrival) prepare() error {
	for _, e := range a.listing.Entries {
		old, err := a.root.Lstat(a.final(e))
		switch {
		case err == nil && e.Folder && old.Mode().Type() == fs.ModeSymlink:
			err = fmt.Errorf("%s is a symbolic link, and none is followed inside the destination", filepath.Join(a.root.Name(), a.final(e)))
		case err == nil && old.IsDir() != e.Folder:
			err = fmt.Errorf("%s is in the way: one is a folder and the other is not", filepath.Join(a.root.Name(), a.final(e)))
		case e.Folder:
			err = a.root.Mkdir(a.drafted(e), e.Mode.Perm()|0o700)
		default:
			err = a.reserve(e)
		}
		if err != nil {
			return withoutPath(err)
		}
	}
	return nil
}

func (a *arrival) reserve(e listed) error {
	file, err := a.root.OpenFile(a.drafted(e), os.O_WRONLY|os.O_CREATE|os.O_EXCL, e.Mode.Perm()|0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	for err = unix.EINTR; e.Size != 0 && errors.Is(err, unix.EINTR); {
		err = unix.Fallocate(int(file.Fd()), 0, 0, e.Size)
	}
	if e.Size == 0 || errors.Is(err, unix.EOPNOTSUPP) { // there, a write will find out
		return nil
	}
	return err
}

// withoutPath drops the draft's name, which means nothing to the user.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}

func (a *arrival) commit() error {
	moved := "" // a folder that went as a whole
	for _, e := range a.listing.Entries {
		if moved != "" && strings.HasPrefix(a.drafted(e), moved+"/") {
			continue
		}
		if _, err := a.root.Lstat(a.final(e)); e.Folder && err == nil {
			continue
		}
		if err := a.root.Rename(a.drafted(e), a.final(e)); err != nil {
			return err
		}
		moved = a.drafted(e)
	}
	home, err := a.root.Open(".")
	if err != nil {
		return err
	}
	defer home.Close()
	_ = home.Sync() // some file systems cannot sync a folder; the files themselves have been
	return nil
}

func (a *arrival) discard() {
	_ = a.root.RemoveAll(a.draft) // it is hidden, and the error that led here matters more
	a.root.Close()
}

// sink is a file on its way in.
type sink struct {
	*os.File
	advance func(bytes int)
}

func (s sink) WriteAt(p []byte, offset int64) (int, error) {
	n, err := s.File.WriteAt(p, offset)
	// Start writing back now, so that the final sync has little left to do. It is only a hint.
	_ = unix.SyncFileRange(int(s.Fd()), offset, int64(n), unix.SYNC_FILE_RANGE_WRITE)
	s.advance(n)
	return n, withoutPath(err)
}

func (t *fileTransfer) recvFile(ctx context.Context, tag int64, a *arrival, e listed) error {
	file, err := a.root.OpenFile(a.drafted(e), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	what := "writing " + filepath.Join(a.target, string(e.Path))
	op := &operation{what: func() string { return what }}
	op.choose = func(_ []byte, size int64) (payload, error) {
		if size != e.Size {
			return nil, fmt.Errorf("%d bytes came where %d were listed", size, e.Size)
		}
		return sink{file, t.advance}, nil
	}
	t.group.recv(ctx, op, proto.Recv{Src: t.peer, Tag: tag}, nil)
	if <-op.done; op.err != nil {
		file.Close()
		return op.err
	}
	if err := cmp.Or(file.Sync(), file.Close()); err != nil {
		return fmt.Errorf("%s: %w", what, withoutPath(err))
	}
	return nil
}
