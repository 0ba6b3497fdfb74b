package weights

// The store knows which processes are in a fetch, and how far each has come, so that status and recordings can show them.

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

// waiter is one client's fetch, from its request until its bytes are on this node. Store.mu guards it.
type waiter struct {
	key                Key
	pid                int
	version, newerThan int64 // as it asked
	since              time.Duration
	traced             *trace.Fetch

	chosen    *record // nil while it waits for a version
	comparing bool    // it is a stream that has not started
}

// shownName is what status and recordings call the weights. Every client can read those, so a name under a token is
// replaced by a number. That comes from a seed that never leaves the daemon, so it cannot be used to test guesses.
func (s *Store) shownName(key Key) string {
	if key.Scope == scopeOf("") {
		return key.Name
	}
	return fmt.Sprintf("(private %06x)", maphash.Comparable(s.nameSeed, key)>>40)
}

func (s *Store) addWaiter(key Key, request proto.StoreRequest, pid int) *waiter {
	tracker := s.config.Tracker
	w := &waiter{key: key, pid: pid, version: request.Version, newerThan: request.NewerThan, since: tracker.Now()}
	w.traced = tracker.BeginFetch(s.shownName(key), pid, request.NewerThan)

	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiters[w] = true
	return w
}

func (s *Store) noteChosen(w *waiter, rec record) {
	w.traced.Found(rec.Number)
	s.mu.Lock()
	defer s.mu.Unlock()
	w.chosen = &rec
}

func (s *Store) noteComparing(w *waiter, comparing bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	w.comparing = comparing
}

// removeWaiter may be repeated. The first outcome counts.
func (s *Store) removeWaiter(w *waiter, code proto.Code, bytes int64) {
	w.traced.End(code, bytes)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.waiters, w)
}

// outcomeOf returns how a stream's download has ended.
func (st *Stream) outcomeOf(err error) proto.Code {
	coded, hasCode := errors.AsType[*proto.Error](err)
	switch {
	case err == nil:
		return proto.OK
	case st.ctx.Err() != nil:
		return proto.Cancelled
	case hasCode:
		return coded.Code
	}
	return proto.PeerLost
}

// fetchID is the same for all the waiters that status shows together.
type fetchID struct {
	key                Key
	state              string
	version, newerThan int64
}

// Fetches describes what the node's clients are waiting for, and the downloads that go on after they have given up.
func (s *Store) Fetches() []proto.FetchStatus {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.config.Tracker.Now()

	found := map[fetchID]*proto.FetchStatus{}
	entry := func(id fetchID, since time.Duration) *proto.FetchStatus {
		if found[id] == nil {
			found[id] = &proto.FetchStatus{
				Node: s.config.Node, Name: s.shownName(id.key), State: id.state, Version: id.version, NewerThan: id.newerThan,
				PIDs: []int{}, Sources: []proto.FetchSource{},
			}
		}
		found[id].Seconds = max(found[id].Seconds, (now - since).Seconds())
		return found[id]
	}
	for w := range s.waiters {
		status := entry(s.identify(w), w.since)
		status.PIDs = append(status.PIDs, w.pid)
	}
	for _, r := range s.replicas {
		if r.download != nil {
			m := r.download.meter
			m.describe(entry(fetchID{key: r.Key, state: proto.FetchReceiving, version: r.Number}, m.began), now)
		}
	}

	all := []proto.FetchStatus{}
	for _, status := range found {
		slices.Sort(status.PIDs)
		status.PIDs = slices.Compact(status.PIDs)
		all = append(all, *status)
	}
	slices.SortFunc(all, func(a, b proto.FetchStatus) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(b.Seconds, a.Seconds))
	})
	return all
}

// identify needs s.mu.
func (s *Store) identify(w *waiter) fetchID {
	if w.chosen == nil {
		return fetchID{w.key, proto.FetchWaiting, w.version, w.newerThan}
	}

	id := fetchID{key: w.key, state: proto.FetchStarting, version: w.chosen.Number}
	r := s.replicas[w.chosen.ID]
	isDownloading := func(other *replica) bool { return other.download != nil }
	switch {
	case r == nil:
	case w.comparing:
		id.state = proto.FetchComparing
	case isDownloading(r):
		id.state = proto.FetchReceiving
	case !r.settled && slices.ContainsFunc(s.named[w.key], isDownloading):
		id.state = proto.FetchQueued
	}
	return id
}
