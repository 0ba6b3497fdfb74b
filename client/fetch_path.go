package client

// How a version gets into files:
//
//	open     it is opened as a stream, so that the destination is checked before any of its bytes cross the network
//	compare  what an earlier fetch has kept goes to the daemon, which checks it against the version's hashes
//	drain    the daemon fetches the rest, and each range is written as it arrives, so that it outlasts the daemon
//	commit   the files appear

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"p2pd/internal/folder"
	"p2pd/internal/proto"
)

// tensorsFile is where tensors go in a folder, if they were not published as files.
const tensorsFile = "model.safetensors"

// FetchPath is Fetch into a file or a folder, which appears, and goes on after an interruption, as with [Daemon.RecvPath].
// What [Store.PublishPath] published comes byte for byte. Any other version, or some keys of one, becomes a safetensors file:
// model.safetensors, if path is a folder.
func (s *Store) FetchPath(ctx context.Context, name, path string, options FetchOptions) (version int64, summary FileSummary, err error) {
	started := time.Now()
	if options.Delete && options.Keys != nil {
		err = &failure{ErrInvalid, "--delete is refused with --tensor: it would remove a whole checkpoint for some of its tensors"}
	} else {
		err = prepareDestination(ctx, path, options.Delete)
	}
	if err != nil {
		return 0, summary, fmt.Errorf("fetch %q: %w", name, classify(err))
	}
	info, err := os.Stat(path)
	if options.Keys != nil && err == nil && info.IsDir() {
		path += "/" + tensorsFile // a refusal of a named file does not advise --delete
	}

	f := &pathFetch{store: s, name: name, path: path, options: options}
	version, err = f.run(ctx)
	if err != nil {
		return version, summary, withLeftovers(err, path, f.origin())
	}
	summary = f.summary
	summary.Elapsed = time.Since(started)
	summary.Notes = append(summary.Notes, noteLeftovers(path, f.origin())...)
	return version, summary, nil
}

// pathFetch is one call of FetchPath.
type pathFetch struct {
	store      *Store
	name, path string
	options    FetchOptions

	summary FileSummary
}

func (f *pathFetch) origin() string { return "version " + f.name }

// run opens again if a version is lost on its way, since it may have made way for another.
func (f *pathFetch) run(ctx context.Context) (int64, error) {
	losses := map[int64]error{}
	for {
		known := len(losses)
		request := proto.StoreRequest{Name: f.name, Files: true, Stream: true}
		version, err := f.store.open(ctx, ctx, f.options, request, func(opened proto.Opened, w window) error {
			if losses[opened.Version] != nil {
				return losses[opened.Version]
			}
			err := f.write(ctx, opened, w)
			if errors.Is(err, ErrLost) {
				losses[opened.Version] = err
			}
			return err
		})
		isNewLoss := errors.Is(err, ErrLost) && len(losses) > known
		if !isNewLoss || f.options.Version != 0 {
			return version, err
		}
	}
}

func (f *pathFetch) write(ctx context.Context, opened proto.Opened, w window) error {
	explain := func(err error) error { return fmt.Errorf("%s: %w", w.what, classify(err)) }
	layout, err := layOut(opened)
	if err != nil {
		return explain(err)
	}
	arrival, err := folder.Begin(ctx, f.path, layout.listing, folder.Options{Prune: f.options.Delete, Origin: f.origin()})
	if err != nil {
		return explain(err)
	}
	defer arrival.Close()

	files := &versionFiles{layout: layout}
	files.open = func(entry int) (*folder.Writer, error) { return arrival.Open(layout.listing.Entries[entry]) }
	reused, err := f.fill(ctx, w, files, arrival.Kept())
	err = cmp.Or(err, files.close())
	if err != nil {
		return err
	}
	deleted, err := arrival.Commit(ctx)
	if err != nil {
		return explain(err)
	}

	f.summary = summarize(layout.listing, arrival.Path(), time.Now())
	f.summary.Reused, f.summary.Deleted, f.summary.Metadata = reused, deleted, opened.Metadata
	return nil
}

func (f *pathFetch) fill(ctx context.Context, w window, files *versionFiles, kept []folder.Span) (reused int64, err error) {
	err = files.writeHeader()
	if err != nil {
		return 0, err
	}
	err = f.compare(ctx, w, files, files.layout.rangesIn(kept))
	if err != nil {
		return 0, err
	}
	return f.drain(ctx, w, files)
}

func (f *pathFetch) compare(ctx context.Context, w window, files *versionFiles, kept []proto.Range) error {
	if len(kept) == 0 {
		return nil
	}
	handle, err := f.store.ask(ctx, w.what, proto.StoreRequest{Action: proto.StoreCompare, Name: f.name, Handle: w.handle}, new(any))
	if err != nil {
		return err
	}
	defer w.daemon.write(proto.Release{Handle: handle})

	w.handle = handle
	for _, r := range kept {
		read := func(p []byte, at int64) (int, error) { return files.access(p, r.Offset+at, (*folder.Writer).ReadAt) }
		err = w.move(ctx, r.Offset, r.Size, read, nil)
		if err != nil {
			return err
		}
	}
	return nil
}

// drain returns how many bytes the daemon has left out, because they matched.
func (f *pathFetch) drain(ctx context.Context, w window, files *versionFiles) (reused int64, err error) {
	meter := &progress{report: f.options.Progress, total: files.layout.size}
	for first := true; ; first = false {
		var available proto.Available
		_, err = f.store.ask(ctx, w.what, proto.StoreRequest{Action: proto.StoreNext, Name: f.name, Handle: w.handle}, &available)
		if err != nil {
			return 0, err
		}
		if available.Lost != "" {
			return 0, blame(proto.AtNode(available.LostNode), &failure{ErrLost, w.what + ": " + available.Lost})
		}
		if first {
			reused = files.layout.size - available.Left
			for _, r := range available.Ranges {
				reused -= r.Size
			}
			meter.add(reused)
		}

		for _, r := range available.Ranges {
			err = w.move(ctx, r.Offset, r.Size, nil, func(p []byte, at int64) (int, error) {
				n, err := files.access(p, r.Offset+at, (*folder.Writer).WriteAt)
				meter.add(int64(n))
				return n, err
			})
			if err != nil {
				return 0, err
			}
		}
		if available.Left == 0 {
			return reused, nil
		}
	}
}

// versionFiles spreads a version's bytes over its files, so that many small ones share a trip to the daemon.
type versionFiles struct {
	layout fileLayout
	openFile[*folder.Writer]
}

func (v *versionFiles) writeHeader() error {
	if v.layout.header == nil {
		return nil
	}
	file, err := v.get(0)
	if err != nil {
		return err
	}
	_, err = file.WriteAt(v.layout.header, 0)
	return err
}

// access reads or writes the files for the version's bytes at offset.
func (v *versionFiles) access(p []byte, offset int64, do func(*folder.Writer, []byte, int64) (int, error)) (n int, err error) {
	for n < len(p) {
		span, found := v.layout.locate(offset + int64(n))
		if !found {
			return n, errors.New("the version has more bytes than its files")
		}
		file, err := v.get(span.Entry)
		if err != nil {
			return n, err
		}
		length := min(int64(len(p)-n), span.Size)
		_, err = do(file, p[n:][:length], span.Offset)
		if err != nil {
			return n, err
		}
		n += int(length)
	}
	return n, nil
}
