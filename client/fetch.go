package client

import (
	"context"
	"errors"
	"fmt"

	"p2pd/internal/proto"
)

// FetchOptions choose a version, and what of it. The zero value is all of the newest.
type FetchOptions struct {
	// NewerThan makes the fetch wait for a version with a higher number.
	NewerThan int64
	// Version, unless it is 0, is the only one that will do. It is not waited for.
	Version int64
	// Keys, unless nil, are the tensors to get. Only their bytes cross the network.
	Keys []string
}

// Weights are the tensors of one version.
type Weights struct {
	Version int64
	Tensors []Tensor
}

// Fetch waits for a version, and returns it once this node holds it, verified. With out, it then fills those tensors,
// whose names, dtypes and shapes must be the version's; without, it allocates. With [ErrLost], the result has the lost version's number.
func (s *Store) Fetch(ctx context.Context, name string, options FetchOptions, out ...Tensor) (Weights, error) {
	own, err := describe(out)
	if err != nil {
		return Weights{}, fmt.Errorf("fetch %q: %w", name, err)
	}
	var tensors []Tensor
	version, err := s.fetch(ctx, name, options, false, func(opened proto.Opened, w window) (err error) {
		stored := description{Batch: true}
		for _, e := range opened.Entries {
			stored.Entries = append(stored.Entries, entry{e.Name, e.Kind, e.DType, e.Shape, e.Size})
		}
		if own.Batch = true; len(out) == 0 {
			tensors = stored.allocate()
		} else if tensors, err = stored.fit(out, own, fmt.Sprint("version ", opened.Version), "out"); err != nil {
			return fmt.Errorf("%s: %w", w.what, err)
		}
		whole := join(tensors)
		return w.move(ctx, 0, whole.size, nil, whole.WriteAt)
	})
	if err != nil {
		tensors = nil
	}
	return Weights{version, tensors}, err
}

// fetch opens a version for read. If the daemon restarts meanwhile, it opens the same one again.
func (s *Store) fetch(ctx context.Context, name string, o FetchOptions, files bool, read func(proto.Opened, window) error) (version int64, err error) {
	what := fmt.Sprintf("fetch %q", name)
	if o.NewerThan < 0 || o.Version < 0 || o.NewerThan > 0 && o.Version > 0 {
		return 0, &failure{ErrInvalid, what + ": give a version, or one that it must be newer than, and neither below 0"}
	}
	r := proto.StoreRequest{Action: proto.StoreOpen, Name: name, NewerThan: o.NewerThan, Version: o.Version, Keys: o.Keys, Files: files}
	err = again(func() error {
		var opened proto.Opened
		handle, err := s.ask(ctx, what, r, &opened)
		if err != nil {
			return err
		}
		defer s.daemon.write(proto.Release{Handle: handle})
		if r.Version = opened.Version; opened.Lost != "" {
			return &failure{ErrLost, what + ": " + opened.Lost}
		}
		return s.daemon.through(what, handle, func(w window) error { return read(opened, w) })
	})
	if err == nil || errors.Is(err, ErrLost) {
		version = r.Version
	}
	return version, err
}
