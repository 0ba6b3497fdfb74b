package client

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"p2pd/internal/awake"
	"p2pd/internal/proto"
)

// copyTimeout allows for the largest of models.
const copyTimeout = 5 * time.Minute

// defaultStallTimeout is short enough for someone who has pressed Ctrl-C.
const defaultStallTimeout = 5 * time.Second

// FetchOptions choose a version, and what of it. The zero value is all of the newest.
type FetchOptions struct {
	// NewerThan makes the fetch wait for a version with a higher number.
	NewerThan int64
	// Version, unless it is 0, is the only one that will do. It is not waited for.
	Version int64
	// Keys, unless nil, are the tensors to get, at least one. Only their bytes cross the network.
	Keys []string
	// Delete, for [Store.FetchPath], removes whatever the folder holds and the version does not.
	Delete bool
	// Progress, for [Store.FetchPath], is called as bytes are written. It must be quick. It starts again if the version is opened again.
	Progress func(done, total int64)
}

// Weights are the tensors of one version.
type Weights struct {
	Version int64
	Tensors []Tensor
	// Metadata is what was given to [Store.WithMetadata], or nil.
	Metadata json.RawMessage
}

// Fetch waits for a version, and returns it once this node holds it, verified. With out, it then fills those tensors,
// whose names, dtypes and shapes must be the version's; without, it allocates. With [ErrLost], the result has the lost version's number.
//
// Once the copy into out has begun, it is finished and returned even if ctx ends or the daemon restarts.
// It is given up if the daemon or the version has gone for good, or if ctx is cancelled and the daemon then delivers nothing
// for 5 s, as when it has restarted and must download the version again. The error is then [ErrAborted], and only then is out torn.
func (s *Store) Fetch(ctx context.Context, name string, options FetchOptions, out ...Tensor) (Weights, error) {
	own, err := describe(out)
	if out != nil && len(out) == 0 {
		err = &failure{ErrInvalid, "out is empty, so there is nothing to fill"}
	}
	if options.Delete {
		err = &failure{ErrInvalid, "Delete is for FetchPath"}
	}
	if err != nil {
		return Weights{}, fmt.Errorf("fetch %q: %w", name, err)
	}
	own.Batch = true // a version's tensors have names, even if there is only one

	var tensors []Tensor
	var metadata json.RawMessage
	touched := false
	reopening, release := outlast(ctx, s.stallTimeout)
	defer release()
	version, err := s.open(ctx, reopening, options, proto.StoreRequest{Name: name}, func(opened proto.Opened, w window) (err error) {
		stored := description{Batch: true}
		for _, e := range opened.Entries {
			stored.Entries = append(stored.Entries, entry{e.Name, e.Kind, e.DType, e.Shape, e.Size})
		}
		if len(out) == 0 {
			tensors = stored.allocate()
		} else {
			tensors, err = stored.fit(out, own, fmt.Sprint("version ", opened.Version), "out")
			if err == nil {
				err = checkTies(opened, tensors)
			}
			if err != nil {
				return fmt.Errorf("%s: %w", w.what, err)
			}
		}

		copying, cancel := outlast(ctx, 0)
		defer cancel()
		whole := join(tensors)
		metadata = opened.Metadata
		if len(out) == 0 {
			return w.move(copying, 0, whole.size, nil, whole.WriteAt)
		}
		if errors.Is(ctx.Err(), context.Canceled) && !touched {
			return fmt.Errorf("%s: %w", w.what, errorFor(codeFor(ctx), ""))
		}
		return w.drainWhole(copying, whole, s.stallTimeout, &touched)
	})
	if err != nil && touched {
		return Weights{}, restate(err, ErrAborted, err.Error()+"; out may hold parts of two versions")
	} else if err != nil {
		return Weights{Version: version}, err
	}
	return Weights{Version: version, Tensors: tensors, Metadata: metadata}, nil
}

// drainWhole fills out, and sets touched as it begins to. Once ctx has ended, it goes on for as long as the daemon delivers.
func (w window) drainWhole(ctx context.Context, out *spans, stallTimeout time.Duration, touched *bool) error {
	copying, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	var delivered atomic.Bool
	stop := context.AfterFunc(ctx, func() {
		defer cancel()
		for {
			delivered.Store(false)
			waiting, release := awake.WithTimeout(copying, stallTimeout)
			<-waiting.Done()
			release()
			if copying.Err() != nil || !delivered.Load() {
				return
			}
		}
	})
	defer stop()
	return w.move(copying, 0, out.size, nil, func(p []byte, offset int64) (int, error) {
		delivered.Store(true)
		*touched = true
		return out.WriteAt(p, offset)
	})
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

// outlast returns a context that ends copyTimeout after the deadline of ctx, or afterCancel after its cancellation.
func outlast(ctx context.Context, afterCancel time.Duration) (context.Context, context.CancelFunc) {
	later, release := context.WithoutCancel(ctx), func() {}
	if deadline, set := ctx.Deadline(); set {
		later, release = context.WithDeadline(later, deadline.Add(copyTimeout))
	}
	later, cancel := context.WithCancel(later)
	stop := context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.Canceled) {
			awake.AfterFunc(afterCancel, cancel)
		}
	})
	return later, func() {
		stop()
		cancel()
		release()
	}
}

// open opens a version for read. If the daemon restarts under that, it opens the same one again, for as long as reopening lasts.
// If that version has gone too, it takes a newer one in its place, where the options leave the choice.
func (s *Store) open(ctx, reopening context.Context, o FetchOptions, r proto.StoreRequest, read func(proto.Opened, window) error) (int64, error) {
	what := fmt.Sprintf("fetch %q", r.Name)
	if o.NewerThan < 0 || o.Version < 0 || o.NewerThan > 0 && o.Version > 0 {
		return 0, &failure{ErrInvalid, what + ": give a version, or one that it must be newer than, and neither below 0"}
	}
	if o.Keys != nil && len(o.Keys) == 0 {
		return 0, &failure{ErrInvalid, what + ": the list of keys is empty, so there is nothing to fetch"}
	}
	r.Action = proto.StoreOpen
	r.NewerThan = o.NewerThan
	r.Version = o.Version
	r.Keys = o.Keys

	for {
		version, err := s.openOnce(ctx, what, r, read)
		isLost := errors.Is(err, ErrLost)
		mayTakeNewer := isLost && r.Version != o.Version
		switch {
		case errors.Is(err, ErrAborted) && version != 0:
			ctx, r.Version = reopening, version
		case errors.Is(err, ErrAborted):
		case mayTakeNewer && s.isSuperseded(ctx, r.Name, version):
			r.Version, r.NewerThan = 0, version
		case err == nil || isLost:
			return version, err
		default:
			return 0, err
		}
	}
}

// openOnce returns the number that the daemon has chosen even if it then fails.
func (s *Store) openOnce(ctx context.Context, what string, r proto.StoreRequest, read func(proto.Opened, window) error) (int64, error) {
	var opened proto.Opened
	handle, err := s.ask(ctx, what, r, &opened)
	if err != nil {
		return 0, err
	}
	defer s.daemon.write(proto.Release{Handle: handle})
	if opened.Lost != "" {
		return opened.Version, blame(proto.AtNode(opened.LostNode), &failure{ErrLost, what + ": " + opened.Lost})
	}
	return opened.Version, s.daemon.through(what, handle, func(w window) error {
		whole, err := w.description(ctx, opened)
		if err != nil {
			return err
		}
		return read(whole, w)
	})
}

func (s *Store) isSuperseded(ctx context.Context, name string, version int64) bool {
	held, err := s.Versions(ctx, name)
	return err == nil && slices.ContainsFunc(held.Versions, func(v StoredVersion) bool { return v.Version > version })
}

// description completes the answer to an open.
func (w window) description(ctx context.Context, opened proto.Opened) (proto.Opened, error) {
	if long := opened.Long; long != nil {
		text := make([]byte, long.Size)
		if err := w.move(ctx, long.Offset, long.Size, nil, join([]Tensor{{Data: text}}).WriteAt); err != nil {
			return opened, err
		}
		if err := json.Unmarshal(text, &opened); err != nil {
			return opened, fmt.Errorf("%s: %w", w.what, err)
		}
	}
	if string(opened.Metadata) == "null" {
		opened.Metadata = nil
	}
	return opened, nil
}
