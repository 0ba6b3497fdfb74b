package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"p2pd/internal/proto"
)

// publishRestarts is how often a publish begins again. Unlike a fetch, it can also be aborted by what lasts.
const publishRestarts = 10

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
	if len(r.Entries) == 0 {
		return 0, &failure{ErrInvalid, what + ": there is nothing to publish: a version needs a tensor or a file"}
	}
	commit, err := s.commitRequest(r.Name)
	if err != nil {
		return 0, fmt.Errorf("%s: %w", what, err)
	}
	commit.Skeleton, r.Skeleton = r.Skeleton, ""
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
		commit.Drafts = []proto.Draft{draft}
		_, err = s.ask(ctx, what, commit, &version)
		return err
	})
	if err == nil {
		s.published.Store(version)
	}
	return version, err
}

// again repeats attempt while a restart is what ends it.
func again(attempt func() error) error {
	for range publishRestarts {
		err := attempt()
		if !errors.Is(err, ErrAborted) {
			return err
		}
	}
	return attempt()
}

// commitRequest checks the metadata, so that it is refused before any byte is copied.
func (s *Store) commitRequest(name string) (proto.StoreRequest, error) {
	r := proto.StoreRequest{Action: proto.StoreCommit, Name: name, NewerThan: s.published.Load()}
	if s.metadata == nil {
		return r, nil
	}
	encoded, err := json.Marshal(s.metadata)
	if err != nil {
		return r, &failure{ErrInvalid, fmt.Sprint("the metadata is not JSON: ", err)}
	}
	if len(encoded) > proto.MaxMetadata {
		return r, &failure{ErrLimit, "the metadata takes more than 1 MiB: publish what is large as a tensor"}
	}
	r.Metadata = encoded
	return r, nil
}
