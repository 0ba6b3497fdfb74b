package client

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"p2pd/internal/folder"
	"p2pd/internal/proto"
	"p2pd/internal/safetensors"
)

// PublishPath is Publish for a file or a folder, which [Store.FetchPath] writes again byte for byte.
// It is read as by [Daemon.SendPath]. The tensors of its .safetensors files can also be fetched as tensors.
func (s *Store) PublishPath(ctx context.Context, name, path string) (version int64, summary FileSummary, err error) {
	started := time.Now()
	source, err := folder.Scan(path)
	if err != nil {
		return 0, summary, fmt.Errorf("publish %q: %w", name, classify(err))
	}
	summary = summarize(source.Listing, path, started)
	if summary.Files == 0 {
		reasons := append([]string{fmt.Sprintf("publish %q: %s holds no files", name, path)}, summary.Notes...)
		return 0, FileSummary{}, &failure{ErrInvalid, strings.Join(reasons, "; ")}
	}
	listing, err := json.Marshal(source.Listing)
	if err != nil {
		return 0, FileSummary{}, err
	}
	skeleton, err := skeletonOf(source)
	if err != nil {
		return 0, FileSummary{}, fmt.Errorf("publish %q: %w", name, classify(err))
	}

	request := proto.StoreRequest{Name: name, Entries: storedEntries(source), Listing: listing, Skeleton: skeleton}
	version, err = s.publish(ctx, request, func(w window) error {
		files := &filesReader{rest: source.Files}
		defer files.close()
		return w.move(ctx, 0, summary.Bytes, files.read, nil)
	})
	summary.Elapsed = time.Since(started)
	return version, summary, err
}

// skeletonOf finds how Python nested the tensors, if they are all in one file that a fetch has written.
func skeletonOf(source folder.Source) (string, error) {
	indexed := slices.DeleteFunc(slices.Clone(source.Files), func(f *folder.File) bool {
		return f == nil || !strings.EqualFold(filepath.Ext(f.Path()), ".safetensors")
	})
	if len(indexed) != 1 {
		return "", nil
	}
	file, err := indexed[0].Open()
	if err != nil {
		return "", err
	}
	defer file.Close()
	return safetensors.Skeleton(file, indexed[0].Header), nil
}

// storedEntries has each file's bytes that are no tensor, and then its tensors. One whose name several files have is called PATH:NAME.
func storedEntries(source folder.Source) []proto.Entry {
	files, tensors, _ := source.Listing.Totals()
	uses := make(map[string]int, tensors)
	for _, f := range source.Files {
		if f == nil {
			continue
		}
		for _, t := range f.Tensors {
			uses[t.Name]++
		}
	}

	entries := make([]proto.Entry, 0, files+tensors)
	for i, f := range source.Files {
		if f == nil {
			continue
		}
		path := string(source.Listing.Entries[i].Path)
		header := plainEntry(strconv.Quote(path), f.Header).stored()
		header.Filler = true
		entries = append(entries, header)
		for _, t := range f.Tensors {
			name := t.Name
			if uses[name] > 1 {
				name = path + ":" + name
			}
			entries = append(entries, entry{name, "torch", t.DType, t.Shape, t.Size}.stored())
		}
	}
	return entries
}

// filesReader reads files end to end, so that many small ones share a trip to the daemon.
type filesReader struct {
	rest   []*folder.File // the first is being read; nil stands for a folder
	open   *folder.Reader
	offset int64
}

// read must be called in order of offset.
func (r *filesReader) read(p []byte, _ int64) (n int, err error) {
	for n < len(p) {
		f := r.rest[0]
		if f == nil || r.offset == f.Size() {
			r.close()
			r.rest, r.offset = r.rest[1:], 0
			continue
		}
		if r.open == nil {
			r.open, err = f.Open()
			if err != nil {
				return n, err
			}
		}
		length := min(int64(len(p)-n), f.Size()-r.offset)
		_, err = r.open.ReadAt(p[n:][:length], r.offset)
		if err != nil {
			return n, err
		}
		n += int(length)
		r.offset += length
	}
	return n, nil
}

func (r *filesReader) close() {
	if r.open != nil {
		r.open.Close()
		r.open = nil
	}
}
