package weights

import (
	"context"
	"encoding/json"
	"errors"
	"sync"

	"p2pd/internal/proto"
)

// maxHandles bounds one client's drafts and open versions.
const maxHandles = 256

// privatePublication is logged once, since a worker on another host has no way to learn it.
const privatePublication = "these weights went to the job's own daemons, and end with the job: a worker can fetch them only on one of its hosts, " +
	"with P2PD_SOCKET set to this socket; " + proto.JobRemedy

// restarted is the reason for a handle that is not known.
const restarted = "the daemon has restarted meanwhile"

// handle is a draft, an upload, an open version or a comparison.
type handle interface {
	Move(p []byte, offset int64) error
	Release()
}

// Session is one client's use of the store. It is safe for concurrent use.
type Session struct {
	store *Store
	pid   int // only shown

	// mu is held while a handle's bytes are copied, so that it is not released meanwhile. It is taken before Store.mu.
	mu      sync.Mutex
	handles map[uint64]handle // by the operation that made each; nil once the session is closed
}

// NewSession returns a session for the process with the given id. It must be closed.
func (s *Store) NewSession(pid int) *Session {
	return &Session{store: s, pid: pid, handles: map[uint64]handle{}}
}

// Move copies between a handle and the slot that the frame names.
func (s *Session) Move(f proto.Move, slot []byte) proto.Done {
	s.mu.Lock()
	defer s.mu.Unlock()
	h := s.handles[f.Handle]
	if h == nil {
		return proto.Done{Op: f.Op, Code: proto.Aborted, Text: restarted}
	}

	// The offset is the caller's own argument, so a wrong one does not cost the client its connection.
	err := h.Move(slot, f.Offset)
	if err != nil {
		return proto.Done{Op: f.Op, Code: proto.Invalid, Text: err.Error()}
	}
	return proto.Done{Op: f.Op}
}

// Release gives a handle up, if the session has it.
func (s *Session) Release(number uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h := s.handles[number]; h != nil {
		delete(s.handles, number)
		h.Release()
	}
}

// Close gives every handle up, and any that a request still makes.
func (s *Session) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, h := range s.handles {
		h.Release()
	}
	s.handles = nil
}

func (s *Session) checkRoom() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.handles) >= maxHandles {
		return proto.Errorf(proto.Limit, "this client has %d versions open, which is the limit", maxHandles)
	}
	return nil
}

// keep takes a handle over, and releases it if it cannot be kept.
func (s *Session) keep(number uint64, h handle) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.handles == nil || s.handles[number] != nil {
		h.Release()
		return proto.Errorf(proto.Invalid, "handle %d is in use, or its client has gone", number)
	}
	s.handles[number] = h
	return nil
}

// takeUpload makes an upload the caller's to release.
func (s *Session) takeUpload(number uint64) (*Upload, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	upload, found := s.handles[number].(*Upload)
	if !found {
		return nil, proto.Errorf(proto.Aborted, restarted)
	}
	delete(s.handles, number)
	return upload, nil
}

func (s *Session) stream(number uint64) (*Stream, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stream, found := s.handles[number].(*Stream)
	if !found {
		return nil, proto.Errorf(proto.Aborted, restarted)
	}
	return stream, nil
}

// Request is one request of a client. Call Run, answer the client, and then call End.
type Request struct {
	session *Session
	frame   proto.Store
	body    proto.StoreRequest

	waiter     *waiter // if it is an open
	hasHandle  bool
	lost       bool  // the version that it was to open
	unfinished bool  // a stream has more to give
	size       int64 // of what it published or opened
}

// Request prepares to serve a frame.
func (s *Session) Request(f proto.Store) *Request { return &Request{session: s, frame: f} }

// Run returns the result, to be sent as JSON. It ends soon after ctx does, and its error then says what it was waiting for.
func (r *Request) Run(ctx context.Context) (any, error) {
	if err := r.session.checkRoom(); err != nil {
		return nil, err
	}
	if err := r.parse([]byte(r.frame.Request)); err != nil {
		return nil, err
	}

	if r.body.Action == proto.StoreUploaded {
		upload, err := r.session.takeUpload(r.body.Upload)
		if err != nil {
			return nil, err
		}
		defer upload.Release()
		if err := r.parse(upload.text); err != nil {
			return nil, err
		}
	}

	result, h, err := r.serve(ctx)
	if err == nil && h != nil {
		err = r.session.keep(r.frame.Op, h)
		r.hasHandle = err == nil
	}
	return result, err
}

func (r *Request) parse(text []byte) error {
	r.body = proto.StoreRequest{}
	if err := json.Unmarshal(text, &r.body); err != nil {
		return proto.Errorf(proto.Invalid, "the request is malformed: %v", err)
	}
	return nil
}

// serve returns a handle that counts only if there is no error.
func (r *Request) serve(ctx context.Context) (any, handle, error) {
	s, body := r.session.store, r.body
	key, err := keyOf(body.Name, body.Token, body.Action == proto.StoreList)
	if err != nil {
		return nil, nil, err
	}

	switch body.Action {
	case proto.StoreDraft:
		draft, err := s.Draft(key, body.Entries, body.Listing)
		if err != nil {
			return nil, nil, err
		}
		return draft.ID(), draft, nil

	case proto.StoreUpload:
		upload, err := s.Upload(body.Size)
		return nil, upload, err

	case proto.StoreOpen:
		r.waiter = s.addWaiter(key, body, r.session.pid)
		view, err := s.open(ctx, r.waiter, body)
		if lost, isLost := errors.AsType[*Lost](err); isLost {
			r.lost = true
			return proto.Opened{Version: lost.Version, Lost: lost.Error(), LostNode: lost.Node}, nil, nil
		}
		if err != nil {
			return nil, nil, err
		}
		r.size = view.Size()
		if body.Stream {
			r.unfinished = true
			stream, err := s.stream(view, r.waiter)
			return view.Opened, stream, err
		}
		return view.Opened, view, nil

	case proto.StoreCompare:
		stream, err := r.session.stream(body.Handle)
		if err != nil {
			return nil, nil, err
		}
		return nil, stream.Compare(), nil

	case proto.StoreNext:
		available, err := r.next(ctx)
		return available, nil, err

	case proto.StoreCommit:
		rec, err := s.commit(ctx, key, body)
		if err == nil && s.config.Private {
			s.warned.Do(func() { s.config.Log.Warn(privatePublication, "name", key.Name, "socket", s.config.Socket) })
		}
		r.size = rec.Bytes
		return rec.Number, nil, err

	case proto.StoreList:
		inventory, err := s.list(ctx, key)
		return inventory, nil, err

	case proto.StoreDelete:
		inventory, err := s.delete(ctx, key, body.Version)
		return inventory, nil, err
	}
	return nil, nil, proto.Errorf(proto.Invalid, "the store has no action %q", body.Action)
}

func (r *Request) next(ctx context.Context) (proto.Available, error) {
	stream, err := r.session.stream(r.body.Handle)
	if err != nil {
		return proto.Available{}, err
	}
	available, err := stream.Next(ctx)
	if lost, isLost := errors.AsType[*Lost](err); isLost {
		r.lost = true
		return proto.Available{Lost: lost.Error(), LostNode: lost.Node}, nil
	}
	r.size = stream.Size()
	r.unfinished = available.Left > 0
	return available, err
}

// End takes the code that the client got, which may be a failure although Run succeeded.
func (r *Request) End(code proto.Code) {
	failed := code != proto.OK
	if failed && r.hasHandle {
		r.session.Release(r.frame.Op)
	}

	count := r.session.store.config.Count
	switch r.body.Action {
	case proto.StoreOpen, proto.StoreNext:
		if r.lost && !failed {
			r.endFetch(proto.PeerLost, 0)
		} else if failed || !r.unfinished {
			r.endFetch(code, r.size)
		}
	case proto.StoreCommit:
		count("publish", code, r.size)
	case proto.StoreDraft:
		if failed {
			count("publish", code, 0)
		}
	}
}

func (r *Request) endFetch(code proto.Code, bytes int64) {
	s := r.session.store
	s.config.Count("fetch", code, bytes)
	if r.waiter != nil {
		s.removeWaiter(r.waiter, code, bytes)
	}
}
