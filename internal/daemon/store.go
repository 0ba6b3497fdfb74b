package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/weights"
	"p2pd/internal/wire"
	"p2pd/link"
)

// maxHandles bounds one client's drafts and open versions.
const maxHandles = 256

// privatePublication is logged once, since a worker on another host has no way to learn it.
const privatePublication = "these weights went to the job's own daemons, and end with the job: a worker can fetch them only on one of its hosts, " +
	"with P2PD_SOCKET set to this socket; " + proto.JobRemedy

// A job's own daemon is a process of its own.
var publicationExplained sync.Once

// handle is a draft, an upload or an open version. Only the session's goroutine moves its bytes.
type handle interface {
	Move(p []byte, offset int64) error
	Release()
}

// storeNetwork is the store's way out. The store has a lock of its own, which is taken after d.mu, so this does not take that.
type storeNetwork struct {
	*link.Endpoint
	daemon *Daemon
}

func (n storeNetwork) Members() (live, lost []string) {
	liveMembers, lostMembers := n.daemon.cluster.Members()
	for _, m := range liveMembers {
		live = append(live, m.Name)
	}
	for _, m := range lostMembers {
		lost = append(lost, m.Name)
	}
	return live, lost
}

func (n storeNetwork) Unmet() error {
	d := n.daemon
	if err := d.cluster.Unmet(); err != nil {
		return err
	}
	// The first node of a cluster needs no seed. After a restart the others join it again, if its port is the same.
	awaitsOthers := d.socket.mayHaveHadPeers && d.config.GossipPort != 0 && !d.config.Private
	if awaitsOthers && time.Since(d.started) < weights.MeetingTime {
		return fmt.Errorf("node %q has just started, and nodes that knew it before may be about to join it", d.config.Name)
	}
	return nil
}

func (n storeNetwork) LatestClock(nodes []string) (latest time.Time) {
	if len(nodes) == 0 {
		return latest
	}
	live, lost := n.daemon.cluster.Members()
	for _, m := range slices.Concat(live, lost) {
		if slices.Contains(nodes, m.Name) && m.Clock().After(latest) {
			latest = m.Clock()
		}
	}
	return latest
}

func (n storeNetwork) Private() bool { return n.daemon.config.Private }

// Ask tries twice, since the first question to a node that has restarted is what finds that out.
func (n storeNetwork) Ask(ctx context.Context, patience time.Duration, node string, question, answer any) ([]byte, error) {
	bulk, err := n.daemon.ask(ctx, patience, node, topicStore, question, answer)
	if errors.As(err, new(cutOff)) {
		return n.daemon.ask(ctx, patience, node, topicStore, question, answer)
	}
	return bulk, err
}

func (n storeNetwork) Send(node string, msg []byte) {
	n.Endpoint.Send(node, append([]byte{forStore}, msg...))
	n.Flush(node)
}

// useStore needs d.mu.
func (s *session) useStore(f proto.Store) {
	if len(s.handles) >= maxHandles {
		queue(s, proto.Done{Op: f.Op, Code: proto.Limit, Text: fmt.Sprintf("this client has %d versions open, which is the limit", maxHandles)})
		return
	}
	var request proto.StoreRequest
	var h handle
	var size int64
	s.investigate(f.Op, func(ctx context.Context) (result any, err error) {
		request, err = parseStoreRequest([]byte(f.Request))
		if err == nil && request.Action == proto.StoreUploaded {
			upload := s.takeUpload(request.Upload)
			if upload == nil {
				return nil, proto.Errorf(proto.Aborted, "the daemon has restarted meanwhile")
			}
			defer upload.Release()
			request, err = parseStoreRequest(upload.Text())
		}
		if err != nil {
			return nil, err
		}
		result, h, size, err = s.daemon.serveStore(ctx, request)
		return result, err
	}, func(code proto.Code) {
		if code == proto.OK && h != nil && s.handles[f.Op] == nil {
			s.handles[f.Op] = h
		} else if h != nil {
			h.Release()
		}
		switch {
		case request.Peek && code == proto.OK && h != nil: // the fetch that follows is counted
		case request.Action == proto.StoreOpen && code == proto.OK && h == nil:
			s.daemon.count("fetch", proto.PeerLost, 0)
		case request.Action == proto.StoreOpen:
			s.daemon.count("fetch", code, size)
		case request.Action == proto.StoreCommit, request.Action == proto.StoreCommitMetadata, request.Action == proto.StoreDraft && code != proto.OK:
			s.daemon.count("publish", code, size)
		}
	})
}

func parseStoreRequest(text []byte) (r proto.StoreRequest, err error) {
	if err := json.Unmarshal(text, &r); err != nil {
		return r, proto.Errorf(proto.Invalid, "the request is malformed: %v", err)
	}
	return r, nil
}

// takeUpload makes an upload the caller's to release. It returns nil if there is none of that number.
func (s *session) takeUpload(number uint64) *weights.Upload {
	s.daemon.mu.Lock()
	defer s.daemon.unlock()
	upload, found := s.handles[number].(*weights.Upload)
	if found {
		delete(s.handles, number)
	}
	return upload
}

func (d *Daemon) serveStore(ctx context.Context, r proto.StoreRequest) (result any, h handle, size int64, err error) {
	key, err := weights.KeyOf(r.Name, r.Token, r.Action == proto.StoreList)
	if err != nil {
		return nil, nil, 0, err
	}
	switch r.Action {
	case proto.StoreDraft:
		draft, err := d.store.Draft(key, r.Entries, r.Listing)
		if err != nil {
			return nil, nil, 0, err
		}
		return draft.ID(), draft, 0, nil
	case proto.StoreUpload:
		upload, err := d.store.Upload(r.Size)
		if err != nil {
			return nil, nil, 0, err
		}
		return nil, upload, 0, nil
	case proto.StoreOpen:
		view, err := d.store.Open(ctx, key, weights.Wish{Version: r.Version, NewerThan: r.NewerThan, Keys: r.Keys, Files: r.Files, Peek: r.Peek, Long: r.Long})
		if lost, isLost := errors.AsType[*weights.Lost](err); isLost {
			return proto.Opened{Version: lost.Version, Lost: lost.Error()}, nil, 0, nil
		} else if err != nil {
			return nil, nil, 0, err
		}
		return view.Opened, view, view.Size(), nil
	case proto.StoreCommit, proto.StoreCommitMetadata:
		if err = d.checkNodes(r.Drafts); err == nil {
			result, size, err = d.store.Commit(ctx, key, weights.Proposal{Drafts: r.Drafts, Metadata: r.Metadata, NewerThan: r.NewerThan})
		}
		if err == nil && d.config.Private {
			publicationExplained.Do(func() { d.config.Log.Warn(privatePublication, "name", r.Name, "socket", d.config.Socket) })
		}
	case proto.StoreList:
		result, err = d.store.List(ctx, key)
	case proto.StoreDelete:
		result, err = d.store.Delete(ctx, key, r.Version)
	default:
		err = proto.Errorf(proto.Invalid, "the store has no action %q", r.Action)
	}
	return result, nil, size, err
}

// checkNodes keeps a client from filling the links' table of peers.
func (d *Daemon) checkNodes(drafts []proto.Draft) error {
	d.mu.Lock()
	defer d.unlock()
	for _, draft := range drafts {
		if _, known := d.known[draft.Node]; !known {
			return proto.Errorf(proto.Aborted, "node %q is not known to be in the cluster", draft.Node)
		}
	}
	return nil
}

// move copies outside the lock. It is short, so nothing cancels it, and the session cannot end meanwhile.
func (s *session) move(r *wire.Reader) error {
	var f proto.Move
	f.Parse(r)
	var h handle
	var slot []byte
	err := s.locked(r, func() error {
		work := s.regions.Work(f.Region)
		if work == nil || f.Slot < 0 || f.Length <= 0 || f.Length > int64(len(work.Memory))-f.Slot {
			return fmt.Errorf("%d bytes at offset %d are outside work area %d", f.Length, f.Slot, f.Region)
		}
		h, slot = s.handles[f.Handle], work.Memory[f.Slot:][:f.Length]
		return nil
	})
	done := proto.Done{Op: f.Op}
	if h == nil {
		done.Code, done.Text = proto.Aborted, "the daemon has restarted meanwhile"
	} else {
		err = h.Move(slot, f.Offset)
	}
	if err == nil {
		s.daemon.mu.Lock()
		queue(s, done)
		s.daemon.unlock()
	}
	return err
}

// release needs d.mu.
func (s *session) release(number uint64) {
	if h := s.handles[number]; h != nil {
		delete(s.handles, number)
		h.Release()
	}
}
