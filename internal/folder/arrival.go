package folder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const (
	// syncsInFlight lets the file system commit many small files at once.
	syncsInFlight = 32
	// minWriteback is the smallest write that is worth sending to the disk on its own.
	minWriteback = 128 << 10
)

// Arrival is a source on its way in. Its files may be written from several goroutines.
type Arrival struct {
	destination
	*draft
	// fresh means that the folder does not exist, so that the draft is beside it and not inside.
	fresh bool
	// kept has the entries whose files resume has made, with the spans that they came with.
	kept map[int][]Span
}

// Options are what a receiver says of an arrival.
type Options struct {
	// Prune deletes what the folder holds under other names than the source's.
	Prune bool
	// Origin is the same for each run of one command, such as the sender's name. A run supersedes what earlier ones have kept.
	Origin string
}

// Begin checks that the listed source can go to path, and reserves its space. The caller must Close the arrival.
//
// A file replaces path, or goes into it if that is a folder or ends in a slash. A folder becomes path. What the folder holds under
// other names stays. The files start with what interrupted arrivals at path have [Arrival.Kept].
func Begin(ctx context.Context, path string, l Listing, o Options) (*Arrival, error) {
	to, err := locate(path, l, o)
	if err != nil {
		return nil, err
	}
	a, err := open(ctx, to)
	if err != nil {
		return nil, err
	}
	err = a.prepare(ctx)
	if err != nil {
		a.Close()
		return nil, err
	}
	return a, nil
}

func (a *Arrival) prepare(ctx context.Context) error {
	err := a.check(ctx)
	if err != nil {
		return err
	}
	err = a.makeFolders(ctx)
	if err != nil {
		return err
	}
	err = a.resume(ctx)
	if err != nil {
		return err
	}
	return a.reserve(ctx)
}

// open makes an empty draft.
func open(ctx context.Context, to destination) (*Arrival, error) {
	a := &Arrival{destination: to, fresh: to.listing.Folder && !isFolder(to.folder), kept: map[int][]Span{}}
	folder := to.folder
	if a.fresh {
		folder = filepath.Dir(folder)
	}
	err := os.MkdirAll(folder, 0o777) //nolint:gosec // the umask applies, as for mkdir
	if err != nil {
		return nil, err
	}
	folder, err = resolve(folder)
	if err != nil {
		return nil, err
	}
	home, err := openHome(ctx, folder)
	if err != nil {
		return nil, err
	}
	a.draft, err = newDraft(home, a.target(), to.origin)
	if err != nil {
		home.Close()
		return nil, a.wrap(a.listing.Entries[0], err)
	}
	return a, nil
}

func (a *Arrival) check(ctx context.Context) error {
	if a.fresh {
		_, _ = repairFolder(a.home, a.name, "") // it keeps a killed receiver's draft; no other matters to a new folder
		return nil
	}
	defer a.endTurn()
	err := a.enter(ctx)
	if err != nil {
		return err
	}
	_, err = newPlan(a.home, a.destination)
	return err
}

// enter returns once the folder is whole, in its place, and this receiver's to change.
func (a *Arrival) enter(ctx context.Context) error {
	err := a.takeTurn(ctx)
	if err != nil {
		return err
	}
	inPlace, err := awaitInPlace(ctx, a.home)
	if err == nil && !inPlace {
		return fmt.Errorf("%s was replaced during the transfer", a.home.Name())
	}
	return err
}

// Path is what the arrival writes: the file, or the folder.
func (a *Arrival) Path() string { return a.shown(a.file) }

// target is Path, from the folder that holds the draft.
func (a *Arrival) target() string {
	if a.fresh {
		return filepath.Base(a.folder)
	}
	return cmp.Or(a.file, ".")
}

func (a *Arrival) drafted(e Entry) string { return a.path(newName, a.place(e)) }

func (a *Arrival) wrap(e Entry, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("writing %s: %w", a.shown(a.place(e)), withoutPath(err))
}

func (a *Arrival) makeFolders(ctx context.Context) error {
	if !a.listing.Folder {
		return a.wrap(a.listing.Entries[0], a.home.Mkdir(a.path(newName), 0o700))
	}
	for _, e := range a.listing.Entries {
		if !e.Folder {
			continue
		}
		err := cmp.Or(a.home.Mkdir(a.drafted(e), e.permissions()), ctx.Err())
		if err != nil {
			return a.wrap(e, err)
		}
	}
	return nil
}

// reserve makes every file at its full size, so that a full disk shows before any byte moves.
func (a *Arrival) reserve(ctx context.Context) error {
	for i, e := range a.listing.Entries {
		if e.Folder {
			continue
		}
		_, resumed := a.kept[i]
		err := cmp.Or(a.reserveFile(e, resumed), ctx.Err())
		if err != nil {
			return a.wrap(e, err)
		}
	}
	return nil
}

func (a *Arrival) reserveFile(e Entry, resumed bool) error {
	flags := os.O_WRONLY
	if !resumed {
		flags |= os.O_CREATE | os.O_EXCL
	}
	file, err := a.home.OpenFile(a.drafted(e), flags, e.permissions())
	if err != nil {
		return err
	}
	defer file.Close()
	for e.Size != 0 {
		err = unix.Fallocate(int(file.Fd()), 0, 0, e.Size)
		if !errors.Is(err, unix.EINTR) {
			break
		}
	}
	if errors.Is(err, unix.EOPNOTSUPP) { // there, a write will find out
		return nil
	}
	return err
}

// Writer writes one file of an arrival. Its errors name that file.
type Writer struct {
	arrival *Arrival
	entry   Entry
	file    *os.File
}

// Open returns a writer for one of the listing's files.
func (a *Arrival) Open(e Entry) (*Writer, error) {
	file, err := a.home.OpenFile(a.drafted(e), os.O_RDWR, 0)
	if err != nil {
		return nil, a.wrap(e, err)
	}
	return &Writer{a, e, file}, nil
}

// Path is where the file will be.
func (w *Writer) Path() string { return w.arrival.shown(w.arrival.place(w.entry)) }

// ReadAt implements [io.ReaderAt], for what was kept.
func (w *Writer) ReadAt(p []byte, offset int64) (int, error) {
	n, err := w.file.ReadAt(p, offset)
	if err != nil {
		return n, fmt.Errorf("reading what was kept of %s: %w", w.Path(), withoutPath(err))
	}
	return n, nil
}

// WriteAt implements [io.WriterAt].
func (w *Writer) WriteAt(p []byte, offset int64) (int, error) {
	n, err := w.file.WriteAt(p, offset)
	if n >= minWriteback {
		// Start writing back now, so that the final sync has little left to do. It is only a hint.
		_ = unix.SyncFileRange(int(w.file.Fd()), offset, int64(n), unix.SYNC_FILE_RANGE_WRITE)
	}
	return n, w.arrival.wrap(w.entry, err)
}

// Close does not wait for the disk. Commit does, for all files together.
func (w *Writer) Close() error { return w.arrival.wrap(w.entry, w.file.Close()) }

func (a *Arrival) syncFiles(ctx context.Context) error {
	syncing, ctx := errgroup.WithContext(ctx)
	syncing.SetLimit(syncsInFlight)
	for _, e := range a.listing.Entries {
		syncing.Go(func() error {
			if ctx.Err() != nil {
				return a.wrap(e, ctx.Err())
			}
			return a.sync(e)
		})
	}
	return syncing.Wait()
}

func (a *Arrival) sync(e Entry) error {
	if e.Folder {
		syncFolder(a.home, a.drafted(e))
		return nil
	}
	w, err := a.Open(e)
	if err != nil {
		return err
	}
	err = w.file.Sync()
	if err != nil {
		// Pages that failed to reach the disk stay in the cache, where the next run would find them right.
		_ = unix.Fadvise(int(w.file.Fd()), 0, 0, unix.FADV_DONTNEED)
	}
	return cmp.Or(a.wrap(e, err), w.Close())
}

// Close keeps what has arrived and was not committed, unless that is little. [Leftovers] finds it.
func (a *Arrival) Close() {
	_ = a.retire() // it is hidden, and the next receiver tries again
	a.home.Close()
}
