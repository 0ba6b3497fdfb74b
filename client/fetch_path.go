package client

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/safetensors"
)

// FetchPath is Fetch into a file or a folder, which appears as with [Daemon.RecvPath]. What [Store.PublishPath] published comes
// byte for byte. Any other version, or some keys of one, becomes a safetensors file: model.safetensors, if path is a folder.
func (s *Store) FetchPath(ctx context.Context, name, path string, options FetchOptions) (version int64, summary FileSummary, err error) {
	if err := checkDestination(path); err != nil {
		return 0, summary, fmt.Errorf("fetch %q: %w", name, err)
	}
	started := time.Now()
	version, err = s.fetch(ctx, name, options, true, func(opened proto.Opened, w window) error {
		l, write, err := planFiles(ctx, opened, w)
		if err != nil {
			return fmt.Errorf("%s: %w", w.what, err)
		}
		if err := checkLeftovers(path, l); err != nil {
			return fmt.Errorf("%s: %w", w.what, err)
		}
		a, err := newArrival(path, l)
		if err != nil {
			return fmt.Errorf("%s: %w", w.what, err)
		}
		defer a.discard()
		for _, e := range l.Entries {
			if !e.Folder && err == nil {
				err = a.fill(e, write)
			}
		}
		if err != nil {
			return err
		}
		summary = l.summary()
		summary.Path = a.target
		return a.commit()
	})
	summary.Elapsed = time.Since(started)
	return version, summary, err
}

// checkLeftovers refuses a folder with weights that the version would not replace, since a loader might prefer those.
func checkLeftovers(path string, l listing) error {
	if !l.Folder {
		return nil
	}
	coming := map[string]bool{}
	for _, e := range l.Entries {
		coming[filepath.Join(path, string(e.Path))] = e.Folder
	}
	for _, folder := range slices.Sorted(maps.Keys(coming)) {
		if !coming[folder] {
			continue
		}
		present, _ := os.ReadDir(folder) // if it is not there, or in the way, writing deals with that
		for _, old := range present {
			file := filepath.Join(folder, old.Name())
			if _, replaced := coming[file]; !replaced && strings.HasSuffix(strings.TrimSuffix(file, ".index.json"), ".safetensors") {
				return &failure{ErrMismatch, file + " is not of this version, and could be loaded in its place: remove it, or choose another folder"}
			}
		}
	}
	return nil
}

// planFiles returns what to make, and what writes each file in turn.
func planFiles(ctx context.Context, opened proto.Opened, w window) (l listing, write func(listed, io.WriterAt) error, err error) {
	var start int64
	if opened.Listing != nil {
		if err := json.Unmarshal(opened.Listing, &l); err != nil {
			return l, nil, err
		}
		return l, func(e listed, file io.WriterAt) error {
			start += e.Size
			return w.move(ctx, start-e.Size, e.Size, nil, file.WriteAt)
		}, l.validate()
	}
	var tensors []safetensors.Tensor
	for _, e := range opened.Entries {
		tensors = append(tensors, safetensors.Tensor{Name: e.Name, DType: e.DType, Shape: e.Shape, Size: e.Size})
	}
	header, size, err := safetensors.Lay(tensors)
	l = listing{Name: []byte("model.safetensors"), Entries: []listed{{Size: size, Mode: 0o666, Tensors: len(tensors)}}}
	return l, func(_ listed, file io.WriterAt) error {
		_, err := file.WriteAt(header, 0)
		for _, t := range tensors {
			if err == nil {
				err = w.move(ctx, start, t.Size, nil, io.NewOffsetWriter(file, t.Offset).WriteAt)
			}
			start += t.Size
		}
		return err
	}, err
}

func (a *arrival) fill(e listed, write func(listed, io.WriterAt) error) error {
	file, err := a.root.OpenFile(a.drafted(e), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	if err = write(e, sink{file, func(int) {}}); err == nil {
		err = file.Sync()
	}
	if err = cmp.Or(err, file.Close()); err != nil {
		return fmt.Errorf("writing %s: %w", filepath.Join(a.target, string(e.Path)), withoutPath(err))
	}
	return nil
}
