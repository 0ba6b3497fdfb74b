package client

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"p2pd/internal/proto"
)

// The results of Versions and Delete. docs/weights-reference.md lists the fields.
type (
	// Inventory lists versions, and the nodes that did not answer.
	Inventory = proto.Inventory
	// StoredVersion is one version, and the nodes that hold it.
	StoredVersion = proto.StoredVersion
)

// Store is the published versions that one token reaches.
type Store struct {
	daemon *Daemon
	token  string
	// metadata goes with each version that is published. It is not yet encoded.
	metadata any
	// published is the last number that it got, which the next is above whatever the nodes have forgotten.
	published *atomic.Int64
	// stallTimeout is how long a copy that has been cancelled still waits for the daemon's next slice.
	stallTimeout time.Duration
}

// Store returns the versions under a token, which may be empty. The same name under another token is another name.
func (d *Daemon) Store(token string) *Store {
	return &Store{daemon: d, token: token, published: new(atomic.Int64), stallTimeout: defaultStallTimeout}
}

// WithMetadata returns a Store whose Publish and PublishPath attach a value, such as the step, to the version.
// It is anything that [json.Marshal] takes, and comes back as [Weights.Metadata].
func (s *Store) WithMetadata(metadata any) *Store {
	with := *s
	with.metadata = metadata
	return &with
}

// Versions lists what any node holds of a name, or with an empty one, of all.
func (s *Store) Versions(ctx context.Context, name string) (in Inventory, err error) {
	_, err = s.ask(ctx, "list versions", proto.StoreRequest{Action: proto.StoreList, Name: name}, &in)
	return in, err
}

// Delete removes one version from every node, or with 0, all of a name. It returns those that it found.
func (s *Store) Delete(ctx context.Context, name string, version int64) (in Inventory, err error) {
	_, err = s.ask(ctx, fmt.Sprintf("delete %q", name), proto.StoreRequest{Action: proto.StoreDelete, Name: name, Version: version}, &in)
	return in, err
}

// ask returns the handle that the request may have made.
func (s *Store) ask(ctx context.Context, what string, r proto.StoreRequest, result any) (handle uint64, err error) {
	r.Token = s.token
	encoded, err := json.Marshal(r)
	switch {
	case err != nil:
	case !utf8.ValidString(r.Name) || !utf8.ValidString(r.Token): // JSON would make different ones alike
		err = &failure{ErrInvalid, "a name and a token must be UTF-8"}
	case len(encoded) > proto.MaxDescription:
		err = &failure{ErrLimit, "the names and shapes take more than 1 GiB: publish the model in parts, under several names"}
	}
	if err != nil {
		return 0, fmt.Errorf("%s: %w", what, err)
	}
	if len(encoded) > proto.MaxMeta {
		return s.askLong(ctx, what, r.Name, encoded, result)
	}
	err = s.daemon.ask(ctx, what, result, func(op uint64) frame {
		handle = op
		return proto.Store{Op: op, Request: string(encoded)}
	})
	return handle, err
}

// askLong passes a request that no frame can hold through a work area.
func (s *Store) askLong(ctx context.Context, what, name string, request []byte, result any) (handle uint64, err error) {
	if len(name)+len(s.token) > proto.MaxMeta/8 { // JSON can make a text six times as long
		return 0, &failure{ErrInvalid, "the name or the token is too long"}
	}
	size := int64(len(request))
	upload, err := s.ask(ctx, what, proto.StoreRequest{Action: proto.StoreUpload, Name: name, Size: size}, new(any))
	if err != nil {
		return 0, err
	}
	defer s.daemon.write(proto.Release{Handle: upload})
	err = s.daemon.through(what, upload, func(w window) error {
		return w.move(ctx, 0, size, bytes.NewReader(request).ReadAt, nil)
	})
	if err != nil {
		return 0, err
	}
	return s.ask(ctx, what, proto.StoreRequest{Action: proto.StoreUploaded, Name: name, Upload: upload}, result)
}
