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
