package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"p2pd/internal/proto"
)

// copyPatience allows for the largest of models.
const copyPatience = 5 * time.Minute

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
//
// A deadline does not cut the copy from the daemon short. If anything else does, the error is [ErrAborted], and only then is out torn.
func (s *Store) Fetch(ctx context.Context, name string, options FetchOptions, out ...Tensor) (Weights, error) {
	own, err := describe(out)
	if err != nil {
		return Weights{}, fmt.Errorf("fetch %q: %w", name, err)
	}
	var tensors []Tensor
	touched := false
	version, err := s.fetch(ctx, name, options, false, func(opened proto.Opened, w window) (err error) {
		stored := description{Batch: true}
		for _, e := range opened.Entries {
			stored.Entries = append(stored.Entries, entry{e.Name, e.Kind, e.DType, e.Shape, e.Size})
		}
		if own.Batch = true; len(out) == 0 {
			tensors = stored.allocate()
		} else if tensors, err = stored.fit(out, own, fmt.Sprint("version ", opened.Version), "out"); err != nil {
			return fmt.Errorf("%s: %w", w.what, err)
		} else if err = checkTies(opened, tensors); err != nil {
			return fmt.Errorf("%s: %w", w.what, err)
		}
		copying, cancel := outlastDeadline(ctx)
		defer cancel()
		whole := join(tensors)
		touched = len(out) > 0
		return w.move(copying, 0, whole.size, nil, whole.WriteAt)
	})
	if err != nil && touched {
		return Weights{}, &failure{ErrAborted, err.Error() + "; out may hold parts of two versions"}
	} else if err != nil {
		tensors = nil
	}
	return Weights{version, tensors}, err
}

// checkTies refuses to write different values into the same memory.
func checkTies(opened proto.Opened, out []Tensor) error {
	values := map[*byte]string{}
	for i, e := range opened.Entries {
		if e.Size == 0 {
			continue
		}
		value := *cmp.Or(e.SameAs, &e.Name)
		if other, tied := values[&out[i].Data[0]]; tied && other != value {
			return &failure{ErrMismatch, fmt.Sprintf("%q and %q share memory in out, but differ in version %d", other, e.Name, opened.Version)}
		}
		values[&out[i].Data[0]] = value
	}
	return nil
}

// outlastDeadline returns a context that ends when ctx is cancelled, but only copyPatience after its deadline.
func outlastDeadline(ctx context.Context) (context.Context, context.CancelFunc) {
	deadline, set := ctx.Deadline()
	if !set {
		return context.WithCancel(ctx)
	}
	later, cancel := context.WithDeadline(context.WithoutCancel(ctx), deadline.Add(copyPatience))
	stop := context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.Canceled) {
			cancel()
		}
	})
	return later, func() { stop(); cancel() }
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
