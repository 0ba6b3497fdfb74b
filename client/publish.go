package client

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"p2pd/internal/proto"
)

// Publish makes a new version of the tensors, and returns its number once they may change again.
// The version outlives this client. Numbers rise, but not by one.
func (s *Store) Publish(ctx context.Context, name string, tensors ...Tensor) (int64, error) {
	d, err := describe(tensors)
	if err != nil {
		return 0, fmt.Errorf("publish %q: %w", name, err)
	}
	var entries []proto.Entry
	for _, e := range d.Entries {
		entries = append(entries, e.stored())
	}
	whole := join(tensors)
	return s.publish(ctx, proto.StoreRequest{Name: name, Entries: entries}, func(w window) error { return w.move(ctx, 0, whole.size, whole.ReadAt, nil) })
}

func (e entry) stored() proto.Entry {
	return proto.Entry{Name: e.name, Kind: e.kind, DType: e.dtype, Shape: append([]int64{}, e.shape...), Size: e.size}
}

func (s *Store) publish(ctx context.Context, r proto.StoreRequest, write func(window) error) (version int64, err error) {
	what := fmt.Sprintf("publish %q", r.Name)
	r.Action = proto.StoreDraft
	err = again(func() error {
		var draft proto.Draft
		handle, err := s.ask(ctx, what, r, &draft)
		if err != nil {
			return err
		}
		defer s.daemon.write(proto.Release{Handle: handle})
		if err := s.daemon.through(what, handle, write); err != nil {
			return err
		}
		_, err = s.ask(ctx, what, proto.StoreRequest{Action: proto.StoreCommit, Name: r.Name, Drafts: []proto.Draft{draft}}, &version)
		return err
	})
	return version, err
}

// PublishPath is Publish for a file or a folder, which [Store.FetchPath] writes again byte for byte.
// The tensors of its .safetensors files can also be fetched as tensors. Symbolic links are followed.
func (s *Store) PublishPath(ctx context.Context, name, path string) (version int64, summary FileSummary, err error) {
	started, r := time.Now(), proto.StoreRequest{Name: name}
	l, err := list(path)
	var files []*source
	if err == nil {
		files, r.Entries, err = l.index(path)
	}
	if err == nil {
		r.Listing, err = json.Marshal(l)
	}
	if err != nil {
		return 0, summary, fmt.Errorf("publish %q: %w", name, err)
	}
	version, err = s.publish(ctx, r, func(w window) (err error) {
		var start int64
		for _, f := range files {
			if f.file, err = os.Open(f.file.Name()); err != nil {
				return err
			}
			err = w.move(ctx, start, f.info.Size(), f.ReadAt, nil)
			if f.file.Close(); err != nil {
				return err
			}
			start += f.info.Size()
		}
		return nil
	})
	summary = l.summary()
	summary.Path, summary.Elapsed = path, time.Since(started)
	return version, summary, err
}

// index returns the files, closed, and their entries. A tensor whose name several files have is called PATH:NAME.
func (l listing) index(root string) (files []*source, entries []proto.Entry, err error) {
	var paths []string
	uses := map[string]int{}
	for _, e := range l.Entries {
		if e.Folder {
			continue
		}
		f, err := openSource(filepath.Join(root, string(e.Path)))
		if err != nil {
			return nil, nil, err
		}
		if f.file.Close(); f.info.Size() != e.Size {
			return nil, nil, changed(f.file.Name())
		}
		f.advance, files = func(int) {}, append(files, f)
		for i, part := range f.description.Entries {
			stored := part.stored()
			if stored.Filler = i == 0; stored.Filler {
				stored.Name = strconv.Quote(string(e.Path))
			} else {
				stored.Kind = "torch"
				uses[stored.Name]++
			}
			entries, paths = append(entries, stored), append(paths, string(e.Path))
		}
	}
	for i := range entries {
		if e := &entries[i]; !e.Filler && uses[e.Name] > 1 {
			e.Name = paths[i] + ":" + e.Name
		}
	}
	return files, entries, nil
}
